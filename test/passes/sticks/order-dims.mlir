// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-order-dims | FileCheck %s

!left = tensor<32x512x128xf16, #ktir.sticks<512x2x32x64, [1, 2, 0, 2]>>
!right = tensor<32x128x64xf16, #ktir.sticks<128x1x32x64, [1, 2, 0, 2]>>
!product = tensor<32x512x64xf16, #ktir.sticks<512x1x32x64, [1, 2, 0, 2]>>

// Leaves alone: all but the weight.
// CHECK-LABEL: ktir.case = "only_constants_by_default"
// CHECK: ktir.empty {{.+}} #ktir.sticks<512x2x32x64, [1, 2, 0, 2]>
// CHECK: ktir.upload {{.+}} #ktir.sticks<32x1x128x64, [0, 2, 1, 2]>
// CHECK: #ktir.sticks<512x1x32x64, [1, 2, 0, 2]>
module attributes {ktir.case = "only_constants_by_default", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[32,128,64],f16>) {
    %x = ktir.empty : !left
    %w = ktir.upload %a resident : !right
    %y = ktir.compute batchmatmul(%x[b, m, k], %w[b, k, n]) -> [b, m, n] for (b: 32, m: 512, n: 64, reduce k: 128) : !product
    return
  }
}
