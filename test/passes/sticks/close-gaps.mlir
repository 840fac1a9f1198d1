// RUN: ktir-opt %s --split-input-file --mlir-print-local-scope --ktir-close-gaps | FileCheck %s

!image = tensor<8x56x64xf16, #ktir.sticks<8x64x1x64, [0, 1, 2, 2]>>
!taps = tensor<3x3x64x64xf16, #ktir.sticks<3x3x1x64x64, [0, 1, 3, 2, 3]>>
!features = tensor<6x54x64xf16, #ktir.sticks<6x54x1x64, [0, 1, 2, 2]>>

// CHECK-LABEL: ktir.case = "padded_input"
// CHECK: %[[COPY:.+]] = ktir.compute identity(%0[i, j, k])
// CHECK: #ktir.sticks<8x56x1x64,
// CHECK: ktir.compute conv2d(%[[COPY]]
// CHECK-NOT: identity
module attributes {ktir.case = "padded_input", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !image
    %w = ktir.empty : !taps
    %y = ktir.compute conv2d(%x[h + r, w + s, c], %w[r, s, c, n]) -> [h, w, n]
        for (h: 6, w: 54, n: 64, reduce c: 64, reduce r: 3, reduce s: 3) : !features
    return
  }
}

// -----

!image = tensor<8x56x64xf16, #ktir.sticks<8x56x1x64, [0, 1, 2, 2]>>
!taps = tensor<3x3x64x64xf16, #ktir.sticks<3x3x1x64x64, [0, 1, 3, 2, 3]>>
!features = tensor<6x54x64xf16, #ktir.sticks<6x64x1x64, [0, 1, 2, 2]>>

// CHECK-LABEL: ktir.case = "padded_result"
// CHECK-NOT: identity
// CHECK: %[[WHOLE:.+]] = ktir.compute conv2d(%0
// CHECK: ktir.compute identity(%[[WHOLE]]
// CHECK: #ktir.sticks<6x64x1x64,
module attributes {ktir.case = "padded_result", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !image
    %w = ktir.empty : !taps
    %y = ktir.compute conv2d(%x[h + r, w + s, c], %w[r, s, c, n]) -> [h, w, n]
        for (h: 6, w: 54, n: 64, reduce c: 64, reduce r: 3, reduce s: 3) : !features
    return
  }
}

// -----

!image = tensor<8x56x64xf16, #ktir.sticks<8x56x1x64, [0, 1, 2, 2]>>
!taps = tensor<3x3x64x64xf16, #ktir.sticks<3x3x1x64x64, [0, 1, 3, 2, 3]>>
!features = tensor<6x54x64xf16, #ktir.sticks<6x54x1x64, [0, 1, 2, 2]>>

// Leaves alone: buffers that it visits whole.
// CHECK-LABEL: ktir.case = "no_gap"
// CHECK-NOT: identity
// CHECK: ktir.compute conv2d
// CHECK-NOT: identity
module attributes {ktir.case = "no_gap", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !image
    %w = ktir.empty : !taps
    %y = ktir.compute conv2d(%x[h + r, w + s, c], %w[r, s, c, n]) -> [h, w, n]
        for (h: 6, w: 54, n: 64, reduce c: 64, reduce r: 3, reduce s: 3) : !features
    return
  }
}
