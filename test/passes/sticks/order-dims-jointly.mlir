// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-order-dims=activations=true | FileCheck %s

!left = tensor<32x512x128xf16, #ktir.sticks<512x2x32x64, [1, 2, 0, 2]>>
!right = tensor<32x128x64xf16, #ktir.sticks<128x1x32x64, [1, 2, 0, 2]>>
!product = tensor<32x512x64xf16, #ktir.sticks<512x1x32x64, [1, 2, 0, 2]>>

// CHECK-LABEL: ktir.case = "batch_first_and_longest_last"
// CHECK: ktir.empty {{.+}} #ktir.sticks<32x2x512x64, [0, 2, 1, 2]>
// CHECK: ktir.upload {{.+}} #ktir.sticks<32x1x128x64, [0, 2, 1, 2]>
// CHECK: #ktir.sticks<32x1x512x64, [0, 2, 1, 2]>
module attributes {ktir.case = "batch_first_and_longest_last", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[32,128,64],f16>) {
    %x = ktir.empty : !left
    %w = ktir.upload %a resident : !right
    %y = ktir.compute batchmatmul(%x[b, m, k], %w[b, k, n]) -> [b, m, n] for (b: 32, m: 512, n: 64, reduce k: 128) : !product
    return
  }
}

// -----

!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>

// Leaves alone: a table's rows, though they are its longest dim.
// CHECK-LABEL: ktir.case = "indexed_dim_stays_outermost"
// CHECK: ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
module attributes {ktir.case = "indexed_dim_stays_outermost", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[64],si64>) {
    %table = ktir.empty : tensor<64x128xf16, #ktir.sticks<64x2x64, [0, 1, 1]>>
    %ids = ktir.upload %a limit 64 : tensor<64xi32, #ktir.sticks<1x64x32, [-1, 0, -1]>>
    %y = ktir.compute identity(%table[%ids[i], j]) -> [i, j] for (i: 64, j: 128) : !x
    return
  }
}
