// What the kernels that compute a formula share. backends/cuda/expressions.py writes its lists:
//
// FUNCTIONS  FUNCTION(result type, name, (parameters), (expression)), for each scalar function that it uses
// INPUTS     ARRAY(value, role, stored type) or NUMBER(value, role, type)
// STEPS      STEP(value, call of a function)
// TOTALS     TOTAL(value, pass, function, term, start), for row_formula.cu. These are among the STEPS too
// OUTPUTS    OUTPUT(value, role, stored type)
//
// A kernel defines those macros as it needs them, and then names the list. REAL is the type of float arithmetic.
#pragma once
#include "math.cuh"
#include "runs.cuh"

using Real = REAL;

#define FUNCTION(Result, name, parameters, expression) INLINE Result name parameters { return expression; }
FUNCTIONS
#define STEP(value, call) const auto value = call;
