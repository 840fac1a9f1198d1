// RUN: ktir-opt %s --split-input-file --verify-diagnostics --ktir-stickify --mlir-print-local-scope | FileCheck %s

// The weight is uploaded as the matmul wants it. The rows get zeros after K, then are quantised.
// CHECK-LABEL: ktir.case = "ragged_int4"
// CHECK: %[[W:.+]] = ktir.upload %arg1 fill 0.0 {{.+}}xi4, #ktir.sticks<2x64x64x4, [0, 1, 0, 1], padding
// CHECK: %[[ZEROED:.+]] = ktir.compute where3
// CHECK: %[[Q:.+]] = ktir.compute csqint4(%[[ZEROED]][i, j],
// CHECK: xi4, #ktir.sticks<2x3x8x2x16, [1, 0, 1, 0, 1], padding
// CHECK-NEXT: ktir.compute batchmatmulint4(%[[Q]][i, k], %[[W]][j, k])
// CHECK: tensor<5x70x!ktir.dl16, #ktir.sticks<2x6x64, [1, 0, 1]>>
module attributes {ktir.case = "ragged_int4", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[5,200],f16>, %b: !torch.vtensor<[70,200],si8>) {
    %x = ktir.upload %a : tensor<5x200xf16>
    %w = ktir.upload %b : tensor<70x200xi4>
    %q = ktir.compute csqint4(%x[m, k], scaleact = 1.0, shiftact = 0.0) -> [m, k] for (m: 5, k: 200) : tensor<5x200xi4>
    %y = ktir.compute batchmatmulint4(%q[m, k], %w[n, k]) -> [m, n] for (m: 5, n: 70, reduce k: 200) : tensor<5x70x!ktir.dl16>
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!t = tensor<64x128xf16>

// expected-error @below {{batchmatmulfp8 needs f8E4M3FN in a stick that no op can give it}}
module attributes {ktir.case = "quantised_for_the_other_input", ktir.stage = "graph"} {
  func.func @main(%a: !host) {
    %x = ktir.upload %a : !t
    %q = ktir.compute qfp8ch(%x[i, j]) -> [i, j] for (i: 64, j: 128) : tensor<64x128xf8E4M3FN>
    %y = ktir.compute batchmatmulfp8(%q[m, k], %q[n, k]) -> [m, n] for (m: 64, n: 64, reduce k: 128) : tensor<64x64x!ktir.dl16>
    return
  }
}
