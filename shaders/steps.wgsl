  // The STEPS of a formula, for the four elements of a run.
#for value, function, arguments in STEPS
#let calls = [f"{function}({', '.join(f'{argument}.{lane}' for argument in arguments)})" for lane in "xyzw"]
  let ${value} = vec4(${", ".join(calls)});
#end
