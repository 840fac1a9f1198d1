// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// What may not be done with 8-bit and 4-bit data.

func.func @arithmetic(%x: tensor<4xi8>) {
  // expected-error @below {{has no form of abs from [i8] to i8}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) : tensor<4xi8>
  return
}

// -----

func.func @product_in_float16(%x: tensor<4x4xi8>) {
  // expected-error @below {{has no form of batchmatmulint8 from [i8, i8] to f16}}
  %0 = ktir.compute batchmatmulint8(%x[i, k], %x[k, j]) -> [i, j] for (i: 4, j: 4, reduce k: 4) : tensor<4x4xf16>
  return
}

// -----

func.func @no_rows(%x: tensor<4xi4>, %w: tensor<4x4xi4>) {
  // expected-error @below {{expects an M loop and an N loop for batchmatmulint4, even if their size is 1}}
  %0 = ktir.compute batchmatmulint4(%x[j], %w[j, i]) -> [i] for (i: 4, reduce j: 4) : tensor<4x!ktir.dl16>
  return
}

// -----

func.func @nothing_to_pack_across(%x: tensor<4xf16>) {
  // expected-error @below {{expects a loop in each dim that qfp8wt packs into a stick}}
  %0 = ktir.compute qfp8wt(%x[i]) -> [i] for (i: 4) : tensor<4xf8E4M3FN>
  return
}

// -----

!x = tensor<2x128xf16, #ktir.sticks<2x2x64, [1, 0, 1]>>
!rows = tensor<2x128xf8E4M3FN, #ktir.sticks<1x2x128, [1, 0, 1]>>

module attributes {ktir.case = "wrong_parts", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{needs f8E4M3FN in sticks of 64x2}}
    %0 = ktir.compute qfp8wt(%x[i, j]) -> [i, j] for (i: 2, j: 128) : !rows
    return
  }
}

// -----

!rows = tensor<2x128xi8, #ktir.sticks<1x2x128, [1, 0, 1]>>
!pairs = tensor<2x128xi8, #ktir.sticks<2x1x64x2, [1, 0, 1, 0]>>

module attributes {ktir.case = "copy_repacks", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !rows
    // expected-error @below {{changes the stick of i8 data, which no copy can}}
    %0 = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 2, j: 128) : !pairs
    return
  }
}

// -----

!x = tensor<3x64xf16, #ktir.sticks<1x4x64, [1, 0, 1]>>
!fours = tensor<3x64xi4, #ktir.sticks<1x1x64x4, [1, 0, 1, 0]>>

module attributes {ktir.case = "half_a_byte", ktir.stage = "sticks"} {
  func.func @main() {
    %x = ktir.empty : !x
    // expected-error @below {{ends in the middle of a byte of its result}}
    %0 = ktir.compute csqint4wt(%x[i, j], scaleact = 1.0, shiftact = 0.0) -> [i, j] for (i: 3, j: 64) : !fours
    return
  }
}
