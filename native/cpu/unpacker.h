// A packed weight as the tiled products read it: turned, so that each of some columns has a lane.
#pragma once

#include "decoder.h"
#include "product_tiled.h"

typedef struct {
    // The blocks point at this, which leads back to the rest.
    QuantizedProduct plan;
    Table table;
    Matrix low, high, numbers;
} Unpacker;

// Turns `count` elements, from `first` on, of the weight's rows `col` and up.
INLINE void turn(real *to, Matrix rows, isize all_rows, isize first, isize count, isize col, isize cols) {
    Matrix part = from(rows, col, first);
    // Whole vectors turn many times faster, and may reach into the next rows if there are any.
    isize whole = round_up(count, LANES), left = (all_rows - col - cols + 1) * rows.row_step - first * rows.col_step;
    pack_panel(to, flipped(part), whole * rows.col_step <= left ? whole : count, cols);
}
