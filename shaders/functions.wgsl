// Rows of the table of scalar functions, each as a function of its own.
//
// FUNCTIONS  each with its name, parameters, result type and expression
#if FUNCTIONS
#include "math.wgsl"
#end
#for function in FUNCTIONS

fn ${function.name}(${function.parameters}) -> ${function.result} {
  return ${function.result}(${function.expression});
}
#end
