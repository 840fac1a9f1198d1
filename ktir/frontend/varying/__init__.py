"""`dynamic_shapes`: a graph whose sizes are formulas, and static graphs made from it by padding."""
