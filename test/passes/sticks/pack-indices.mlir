// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-pack-indices | FileCheck %s

// CHECK-LABEL: ktir.case = "whole_sticks"
// CHECK: ktir.upload {{.+}} #ktir.sticks<2x32, [0, 0]>
module attributes {ktir.case = "whole_sticks", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[64],si64>) {
    %table = ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
    %ids = ktir.upload %a limit 64 : tensor<64xi32, #ktir.sticks<1x64x32, [-1, 0, -1]>>
    %y = ktir.compute identity(%table[%ids[i], j]) -> [i, j] for (i: 64, j: 128) : tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
    return
  }
}

// -----

// CHECK-LABEL: ktir.case = "less_than_a_stick"
// CHECK: ktir.upload {{.+}} #ktir.sticks<1x32, [0, 0]>
module attributes {ktir.case = "less_than_a_stick", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[5],si64>) {
    %table = ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
    %ids = ktir.upload %a limit 64 : tensor<5xi32, #ktir.sticks<1x5x32, [-1, 0, -1]>>
    %y = ktir.compute identity(%table[%ids[i], j]) -> [i, j] for (i: 5, j: 128) : tensor<5x128xf16, #ktir.sticks<2x5x64, [1, 0, 1]>>
    return
  }
}

// -----

// Leaves alone: a list whose padding would pick further rows.
// CHECK-LABEL: ktir.case = "ragged_list"
// CHECK: ktir.upload {{.+}} #ktir.sticks<1x100x32, [-1, 0, -1]>
module attributes {ktir.case = "ragged_list", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[100],si64>) {
    %table = ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
    %ids = ktir.upload %a limit 64 : tensor<100xi32, #ktir.sticks<1x100x32, [-1, 0, -1]>>
    %y = ktir.compute identity(%table[%ids[i], j]) -> [i, j] for (i: 100, j: 128) : tensor<100x128xf16, #ktir.sticks<2x100x64, [1, 0, 1]>>
    return
  }
}

// -----

// Leaves alone: a list that is read from an offset.
// CHECK-LABEL: ktir.case = "part_of_a_list"
// CHECK: ktir.upload {{.+}} #ktir.sticks<1x64x32, [-1, 0, -1]>
module attributes {ktir.case = "part_of_a_list", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[64],si64>) {
    %table = ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
    %ids = ktir.upload %a limit 64 : tensor<64xi32, #ktir.sticks<1x64x32, [-1, 0, -1]>>
    %y = ktir.compute identity(%table[%ids[i + 3], j]) -> [i, j] for (i: 32, j: 128) : tensor<32x128xf16, #ktir.sticks<2x32x64, [1, 0, 1]>>
    return
  }
}
