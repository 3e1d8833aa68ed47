// What every kernel starts with: its parameters, its operands, and the way from a flat index to their elements.
//
// EXTENSIONS  the optional parts of WGSL that it uses
// PARAMS      the name and type of each uniform
// OPERANDS    by name, each with its binding, dtype, and whether it is written and is accessed as vectors
// RANK        the number of leading axes that `locate` walks
#for extension in EXTENSIONS
enable ${extension};
#end
#if "chromium_experimental_subgroup_matrix" in EXTENSIONS
// Each subgroup has matrices of its own, which the analysis of a whole workgroup would refuse.
diagnostic(off, chromium.subgroup_matrix_uniformity);
#end

// Offsets and steps count elements. A negative step is held modulo 2^32, which adds up to the same address.
struct Params {
#for name, kind in PARAMS
  ${name}: ${kind},
#end
}
@group(0) @binding(0) var<uniform> p: Params;

#include "half.wgsl"
#for name, operand in OPERANDS.items()
#include "operand.wgsl"
#end

// An element index in each operand's binding.
struct Place {
#for name in OPERANDS
  ${name}: u32,
#end
}

fn origin() -> Place {
  return Place(${", ".join(f"p.{name}_offset" for name in OPERANDS)});
}

fn locate(flat: u32) -> Place {
  var at = origin();
  var rest = flat;
#for axis in reversed(range(RANK))
#if axis
  let i${axis} = rest % p.size${axis};
  rest /= p.size${axis};
#else
  let i0 = rest;
#end
#for name in OPERANDS
  at.${name} += i${axis} * p.${name}_step${axis};
#end
#end
  return at;
}

// An axis of the grid holds only 65,535 workgroups, so they are folded into rows. The last row may have spare ones.
// Long work comes as several dispatches, each told where its workgroups start.
fn group_index(id: vec3u) -> u32 {
  return ${"p.first_group + " * ("first_group" in dict(PARAMS))}id.y * p.grid_width + id.x;
}
