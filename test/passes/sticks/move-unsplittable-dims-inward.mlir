// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-move-unsplittable-dims-inward | FileCheck %s

// A restickify takes 64 rows at a time, and those span all 512 KiB.
// CHECK-LABEL: ktir.case = "rows_go_inward"
// CHECK: ktir.empty {{.+}} #ktir.sticks<64x64x64, [1, 0, 1]>
module attributes {ktir.case = "rows_go_inward", ktir.stage = "sticks", ktir.target = {span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : tensor<64x4096xf16, #ktir.sticks<64x64x64, [0, 1, 1]>>
    %y = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : tensor<64x4096xf16, #ktir.sticks<1x4096x64, [0, 1, 0]>>
    return
  }
}

// -----

// Leaves alone: a tensor that is short enough.
// CHECK-LABEL: ktir.case = "within_the_limit"
// CHECK: ktir.empty {{.+}} #ktir.sticks<64x64x64, [0, 1, 1]>
module attributes {ktir.case = "within_the_limit", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : tensor<64x4096xf16, #ktir.sticks<64x64x64, [0, 1, 1]>>
    %y = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : tensor<64x4096xf16, #ktir.sticks<1x4096x64, [0, 1, 0]>>
    return
  }
}

// -----

// Leaves alone: rows that a fold can cut.
// CHECK-LABEL: ktir.case = "a_fold_will_do"
// CHECK: ktir.empty {{.+}} #ktir.sticks<64x64x64, [0, 1, 1]>
module attributes {ktir.case = "a_fold_will_do", ktir.stage = "sticks", ktir.target = {span_bytes = 65536}} {
  func.func @main() {
    %x = ktir.empty : tensor<64x4096xf16, #ktir.sticks<64x64x64, [0, 1, 1]>>
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 4096) : tensor<64x4096xf16, #ktir.sticks<64x64x64, [0, 1, 1]>>
    return
  }
}
