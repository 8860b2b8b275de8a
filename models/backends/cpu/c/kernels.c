// The library is this one translation unit. `abi.py` declares what it exports.
#include "draft_chain.h"

EXPORT const int64_t panel_width = PANEL, tile_queries = TILE, sums_pairs = SUMS_PAIRS;
