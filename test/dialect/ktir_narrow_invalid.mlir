// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What may not be done with 8-bit and 4-bit data.

#same = affine_map<(d0) -> (d0)>

func.func @arithmetic(%x: tensor<4xi8>) {
  // expected-error @below {{has no form of abs from [i8] to i8}}
  %0 = "ktir.compute"(%x) {
    opfunc = "abs", sizes = [4], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
  } : (tensor<4xi8>) -> tensor<4xi8>
  return
}

// -----

func.func @product_in_float16(%x: tensor<4x4xi8>) {
  // expected-error @below {{has no form of batchmatmulint8 from [i8, i8] to f16}}
  %0 = "ktir.compute"(%x, %x) {
    opfunc = "batchmatmulint8", sizes = [4, 4, 4], reduced = [2], operandSegmentSizes = array<i32: 2, 0, 0>,
    maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
  } : (tensor<4x4xi8>, tensor<4x4xi8>) -> tensor<4x4xf16>
  return
}

// -----

func.func @no_rows(%x: tensor<4xi4>, %w: tensor<4x4xi4>) {
  // expected-error @below {{expects an M loop and an N loop for batchmatmulint4, even if their size is 1}}
  %0 = "ktir.compute"(%x, %w) {
    opfunc = "batchmatmulint4", sizes = [4, 4], reduced = [1], operandSegmentSizes = array<i32: 2, 0, 0>,
    maps = [affine_map<(n, k) -> (k)>, affine_map<(n, k) -> (k, n)>, affine_map<(n, k) -> (n)>]
  } : (tensor<4xi4>, tensor<4x4xi4>) -> tensor<4x!ktir.dl16>
  return
}

// -----

#same = affine_map<(d0) -> (d0)>

func.func @nothing_to_pack_across(%x: tensor<4xf16>) {
  // expected-error @below {{expects a loop in each dim that qfp8wt packs into a stick}}
  %0 = "ktir.compute"(%x) {
    opfunc = "qfp8wt", sizes = [4], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
  } : (tensor<4xf16>) -> tensor<4xf8E4M3FN>
  return
}

// -----

!x = tensor<2x128xf16, #ktir.layout<{device_size = [2, 2, 64], dims = [1, 0, 1]}>>
!rows = tensor<2x128xf8E4M3FN, #ktir.layout<{device_size = [1, 2, 128], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "wrong_parts", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{needs f8E4M3FN in sticks of 64x2}}
    %0 = "ktir.compute"(%x) {
      opfunc = "qfp8wt", sizes = [2, 128], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!x) -> !rows
    return
  }
}

// -----

!rows = tensor<2x128xi8, #ktir.layout<{device_size = [1, 2, 128], dims = [1, 0, 1]}>>
!pairs = tensor<2x128xi8, #ktir.layout<{device_size = [2, 1, 64, 2], dims = [1, 0, 1, 0]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "copy_repacks", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !rows
    // expected-error @below {{changes the stick of i8 data, which no copy can}}
    %0 = "ktir.compute"(%x) {
      opfunc = "identity", sizes = [2, 128], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>
    } : (!rows) -> !pairs
    return
  }
}

// -----

!x = tensor<3x64xf16, #ktir.layout<{device_size = [1, 4, 64], dims = [1, 0, 1]}>>
!fours = tensor<3x64xi4, #ktir.layout<{device_size = [1, 1, 64, 4], dims = [1, 0, 1, 0]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>

module attributes {ktir.case = "half_a_byte", ktir.stage = "sticks"} {
  func.func @main() {
    %x = "ktir.empty"() : () -> !x
    // expected-error @below {{ends in the middle of a byte of its result}}
    %0 = "ktir.compute"(%x) {
      opfunc = "csqint4wt", sizes = [3, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
      constants = {scaleact = 1.0, shiftact = 0.0}
    } : (!x) -> !fours
    return
  }
}
