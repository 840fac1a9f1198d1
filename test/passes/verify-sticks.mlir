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

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>

module attributes {ktir.case = "layout_too_early", ktir.stage = "graph"} {
  func.func @main() {
    // expected-error @below {{must not have a layout at stage graph}}
    %x = "ktir.empty"() : () -> !x
    return
  }
}

// -----

module attributes {ktir.case = "layout_missing", ktir.stage = "sticks"} {
  func.func @main() {
    // expected-error @below {{must have a layout at stage sticks}}
    %x = "ktir.empty"() : () -> tensor<4xf16>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "device_argument", ktir.stage = "sticks"} {
  func.func @main(%x: !x) {
    // expected-error @below {{passes a device tensor to or from the host without a copy}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<8x70xf16, #ktir.layout<{device_size = [2, 8, 64], dims = [1, 0, 1], padding = [[1, 0.0]]}>>

module attributes {ktir.case = "unfilled_padding", ktir.stage = "sticks"} {
  func.func @main(%a: !torch.vtensor<[8,70],f16>) {
    // expected-error @below {{claims a value for its padding, but does not fill it with that}}
    %x = "ktir.upload"(%a) : (!torch.vtensor<[8,70],f16>) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "overwrites_its_input", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{reads the tensor that it overwrites}}
    %y = "ktir.compute"(%x, %x) {
      opfunc = "identity", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 1>
    } : (!x, !x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "reads_overwritten", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %w = "ktir.empty"() : () -> !x
    %y = "ktir.compute"(%w, %x) {
      opfunc = "identity", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 1>
    } : (!x, !x) -> !x
    // expected-error @below {{reads a tensor that an earlier op has overwritten in place}}
    %z = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "offset_inside_stick", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{has a view that starts or steps inside a stick of dim 1}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 64], maps = [affine_map<(d0, d1) -> (d0, d1 + 32)>, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> tensor<64x64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [1, 0, 1]}>>
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64x256xf16, #ktir.layout<{device_size = [1, 256, 64], dims = [0, 1, 0]}>>

module attributes {ktir.case = "sticks_disagree", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{breaks the stick rule of neg}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<64x256xf32, #ktir.layout<{device_size = [8, 64, 32], dims = [1, 0, 1]}>>

module attributes {ktir.case = "unstaggered_conversion", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{converts float32 data that is not staggered}}
    %y = "ktir.compute"(%x) {
      opfunc = "dl16tofp32", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf32, #ktir.layout<{device_size = [8, 64, 32], dims = [1, 0, 1]}>>
!y = tensor<64x256xf32, #ktir.layout<{device_size = [8, 64, 32], dims = [1, 0, 1], staggered = true}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "mixed_stagger", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{mixes staggered and unstaggered operands}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<40x256xf16, #ktir.layout<{device_size = [4, 40, 64], dims = [1, 0, 1]}>>
!i = tensor<40xi32, #ktir.layout<{device_size = [2, 32], dims = [0, 0]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "ragged_dense_index", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %i = "ktir.empty"() : () -> !i
    // expected-error @below {{takes 40 indices at a time: neither whole sticks, nor all of one}}
    %y = "ktir.compute"(%x, %i) {
      opfunc = "identity", sizes = [40, 256], maps = [affine_map<(d0, d1)[s0] -> (s0, d1)>, #row, #same], operandSegmentSizes = array<i32: 1, 1, 0>
    } : (!x, !i) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!y = tensor<4x256xf16, #ktir.layout<{device_size = [4, 4, 64], dims = [1, 0, 1]}>>
!i = tensor<4xi32, #ktir.layout<{device_size = [1, 4, 32], dims = [-1, 0, -1]}>>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "indexed_dim_inside", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %i = "ktir.empty"() : () -> !i
    // expected-error @below {{indexes dim 0, which is not outermost on the device}}
    %y = "ktir.compute"(%x, %i) {
      opfunc = "identity", sizes = [4, 256], maps = [affine_map<(d0, d1)[s0] -> (s0, d1)>, #row, #same], operandSegmentSizes = array<i32: 1, 1, 0>
    } : (!x, !i) -> !y
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "needless_mask", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{has a mask but does not reduce along the stick}}
    %y = "ktir.compute"(%x) {
      opfunc = "neg", sizes = [64, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      mask = 0.0
    } : (!x) -> !x
    return
  }
}

// -----

!x = tensor<8x70xf16, #ktir.layout<{device_size = [2, 8, 64], dims = [1, 0, 1]}>>
!y = tensor<8xf16, #ktir.layout<{device_size = [1, 8, 64], dims = [-1, 0, -1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>

module attributes {ktir.case = "missing_mask", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{reduces over padding that is not known to hold 0.0}}
    %y = "ktir.compute"(%x) {
      opfunc = "sum", sizes = [8, 70], maps = [#same, #row], operandSegmentSizes = array<i32: 1, 0, 0>,
      reduced = [1]
    } : (!x) -> !y
    return
  }
}

// -----

!x = tensor<64x64xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [1, 0, 1]}>>
!c = tensor<32x64xf16, #ktir.layout<{device_size = [1, 32, 64], dims = [1, 0, 1]}>>
#a = affine_map<(m, n, k) -> (m * 2, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>

module attributes {ktir.case = "strided_matmul", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{steps over part of a tensor, which batchmatmul cannot}}
    %c = "ktir.compute"(%x, %x) {
      opfunc = "batchmatmul", sizes = [32, 64, 64], maps = [#a, #b, #c], operandSegmentSizes = array<i32: 2, 0, 0>,
      reduced = [2]
    } : (!x, !x) -> !c
    return
  }
}

// -----

!x = tensor<64x256xf16, #ktir.layout<{device_size = [4, 64, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
!w = tensor<64x32xf16, #ktir.layout<{device_size = [1, 64, 64], dims = [1, 0, 1]}>>

module attributes {ktir.case = "padded_write_hits_neighbours", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    %w = "ktir.empty"() : () -> !w
    // expected-error @below {{pads a loop into elements that belong to another part of the tensor}}
    %y = "ktir.compute"(%w, %x) {
      opfunc = "identity", sizes = [64, 32], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 1>
    } : (!w, !x) -> !x
    return
  }
}

// -----

!x = tensor<60x256xf16, #ktir.layout<{device_size = [4, 60, 64], dims = [1, 0, 1]}>>
!y = tensor<60x256xf16, #ktir.layout<{device_size = [1, 256, 64], dims = [0, 1, 0]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "buffer_too_small", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{needs dim 0 padded to at least 64, a multiple of 1, but its layout holds 60}}
    %y = "ktir.compute"(%x) {
      opfunc = "ReStickifyOpHBM", sizes = [60, 256], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !y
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
