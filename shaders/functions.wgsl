// Rows of the table of scalar functions, each as a function of its own.
//
// FUNCTIONS  each with its name, parameters, result type, expression, and the files of the helpers that it calls
#if FUNCTIONS
#include "math.wgsl"
#end
#for helpers in sorted({filename for function in FUNCTIONS for filename in function.helpers})
#include helpers
#end
#for function in FUNCTIONS

fn ${function.name}(${function.parameters}) -> ${function.result} {
  return ${function.result}(${function.expression});
}
#end
