// Every kernel, for one instruction set and one precision. build.py compiles this file once for each pair.
//
// A kernel takes a plan and the call's buffers, and returns OK or an error. No output is empty, and K is not 0.
#define JOIN(name, suffix) lm_##name##_##suffix
#define EXPAND_AND_JOIN(name, suffix) JOIN(name, suffix)
#define KERNEL(name) EXPAND_AND_JOIN(name, SUFFIX)

#include "attention.h"
#include "fwht.h"
#include "normalize.h"
#include "product_stream.h"
#include "product_tiled.h"
#include "rope.h"
#if REAL_BYTES == 4
#include "prologue.h"
#include "quantize.h"
#include "quantized_dot.h"
#include "quantized_tiled.h"
#endif
