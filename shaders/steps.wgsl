  // The INPUTS and STEPS of a formula, for the four elements of a run.
#for value, name in INPUTS
#if name in OPERANDS
  let ${value} = ${name}_load(at.${name} + col * p.${name}_col, p.${name}_col, last);
#else
  let ${value} = vec4(${name});
#end
#end
#for value, function, arguments in STEPS
#let calls = [f"{function}({', '.join(f'{argument}.{lane}' for argument in arguments)})" for lane in "xyzw"]
  let ${value} = vec4(${", ".join(calls)});
#end
