// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What the `graph` and `sticks` stages refuse.

module attributes {ktir.case = "foreign_op", ktir.stage = "graph"} {
  func.func @main() {
    // expected-error @below {{does not belong in @main at stage graph}}
    %zero = arith.constant 0 : index
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "layout_too_early", ktir.stage = "graph"} {
  func.func @main() {
    // expected-error @below {{must not have a layout at stage graph}}
    %x = ktir.empty : !x
    return
  }
}

// -----

module attributes {ktir.case = "layout_missing", ktir.stage = "sticks"} {
  func.func @main() {
    // expected-error @below {{must have a layout at stage sticks}}
    %x = ktir.empty : tensor<4xf16>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "device_argument", ktir.stage = "sticks"} {
  func.func @main(%x: !x) {
    // expected-error @below {{passes a device tensor to or from the host without a copy}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) : !x
    return
  }
}

// -----

!x = tensor<8x70xf16, #ktir.sticks<2x8x64, [1, 0, 1], padding(1 = 0.0)>>

module attributes {ktir.case = "unfilled_padding", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[8,70],f16>) {
    // expected-error @below {{claims a value for its padding, but does not fill it with that}}
    %x = ktir.upload %a : !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "offset_inside_stick", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{has a view that starts or steps inside a stick of dim 1}}
    %y = ktir.compute neg(%x[i, j + 32]) -> [i, j] for (i: 64, j: 64) : tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<64x256xf16, #ktir.sticks<1x256x64, [0, 1, 0]>>

module attributes {ktir.case = "sticks_disagree", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{breaks the stick rule of neg}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<64x256xf32, #ktir.sticks<8x64x32, [1, 0, 1]>>

module attributes {ktir.case = "unstaggered_conversion", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{converts float32 data that is not staggered}}
    %y = ktir.compute dl16tofp32(%x[i, j]) -> [i, j] for (i: 64, j: 256) : !y
    return
  }
}

// -----

!x = tensor<64x256xf32, #ktir.sticks<8x64x32, [1, 0, 1]>>
!y = tensor<64x256xf32, #ktir.sticks<8x64x32, [1, 0, 1], staggered>>

module attributes {ktir.case = "mixed_stagger", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{mixes staggered and unstaggered operands}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<40x256xf16, #ktir.sticks<4x40x64, [1, 0, 1]>>
!i = tensor<40xi32, #ktir.sticks<2x32, [0, 0]>>

module attributes {ktir.case = "ragged_dense_index", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %i = ktir.empty : !i
    // expected-error @below {{takes 40 indices at a time: neither whole sticks, nor all of one}}
    %y = ktir.compute identity(%x[%i[i], j]) -> [i, j] for (i: 40, j: 256) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!y = tensor<4x256xf16, #ktir.sticks<4x4x64, [1, 0, 1]>>
!i = tensor<4xi32, #ktir.sticks<1x4x32, [-1, 0, -1]>>

module attributes {ktir.case = "indexed_dim_inside", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %i = ktir.empty : !i
    // expected-error @below {{indexes dim 0, which is not outermost on the device}}
    %y = ktir.compute identity(%x[%i[i], j]) -> [i, j] for (i: 4, j: 256) : !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>

module attributes {ktir.case = "needless_mask", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{has a mask but does not reduce along the stick}}
    %y = ktir.compute neg(%x[i, j]) -> [i, j] for (i: 64, j: 256) mask 0.0 : !x
    return
  }
}

// -----

!x = tensor<8x70xf16, #ktir.sticks<2x8x64, [1, 0, 1]>>
!y = tensor<8xf16, #ktir.sticks<1x8x64, [-1, 0, -1]>>

module attributes {ktir.case = "missing_mask", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{reduces over padding that is not known to hold 0.0}}
    %y = ktir.compute sum(%x[i, j]) -> [i] for (i: 8, reduce j: 70) : !y
    return
  }
}

// -----

!x = tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>
!c = tensor<32x64xf16, #ktir.sticks<1x32x64, [1, 0, 1]>>

module attributes {ktir.case = "strided_matmul", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{steps over part of a tensor, which batchmatmul cannot}}
    %c = ktir.compute batchmatmul(%x[i * 2, k], %x[k, j]) -> [i, j] for (i: 32, j: 64, reduce k: 64) : !c
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.sticks<4x64x64, [1, 0, 1]>>
!w = tensor<64x32xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>

module attributes {ktir.case = "padded_write_hits_neighbours", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    %w = ktir.empty : !w
    // expected-error @below {{pads a loop into elements that belong to another part of the tensor}}
    %y = ktir.compute identity(%w[i, j]) into %x[i, j] for (i: 64, j: 32) : !x
    return
  }
}

// -----

!x = tensor<60x256xf16, #ktir.sticks<4x60x64, [1, 0, 1]>>
!y = tensor<60x256xf16, #ktir.sticks<1x256x64, [0, 1, 0]>>

module attributes {ktir.case = "buffer_too_small", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{needs dim 0 padded to at least 64, a multiple of 1, but its layout holds 60}}
    %y = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 60, j: 256) : !y
    return
  }
}

// -----

// expected-error @below {{the ktir.kind of arg0 must be input, weight or buffer}}
module attributes {ktir.case = "unknown_kind", ktir.stage = "graph"} {
  func.func @main(%a: !torch.vtensor<[4],f16> {ktir.kind = [1]}) {
    return
  }
}
