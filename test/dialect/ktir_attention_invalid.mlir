// RUN: ktir-opt %s --split-input-file --verify-diagnostics

!t = tensor<8x8xf16>
func.func @too_few_loops(%x: !t) {
  // expected-error @+1 {{expects 4 to 8 positive sizes}}
  %o = ktir.attention(%x[i, j], %x[i, j], %x[i, j]) -> [i, j] for (i: 8, j: 8) dtype f16 scale 1.0 : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @integers(%x: !t) {
  // expected-error @+1 {{expects a dtype among f16, bf16, f32}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype i32 scale 1.0 : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @one_limit(%x: !t) {
  // expected-error @+1 {{expects a band of two limits}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 band(0) : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @unknown_step(%x: !t) {
  // expected-error @+1 {{expects each step to be one of}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 steps(exp) : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @number_for_tanh(%x: !t) {
  // expected-error @+1 {{cannot give the numbers [2.0] to the step tanh}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 steps(tanh 2.0) : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @step_after_bias(%x: !t) {
  // expected-error @+1 {{expects no step after a bias}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 steps(bias, tanh) : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @no_mask(%x: !t) {
  // expected-error @+1 {{expects 4 inputs, 5 maps and 1 or 2 results, but has 3, 4 and 1}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 steps(keep -inf) : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @narrow_result(%x: !t) {
  // expected-error @+1 {{expects tensors of 16-bit or 32-bit floats}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 : tensor<8x8xi8>
  return
}

// -----

!t = tensor<8x8xf16>
func.func @query_along_keys(%x: !t) {
  // expected-error @+1 {{expects input 0 to vary only along the loops [0, 2]}}
  %o = ktir.attention(%x[j, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 : !t
  return
}

// -----

!t = tensor<8x8xf16>
func.func @wrong_shape(%x: !t) {
  // expected-error @+1 {{expects a result of shape [8, 8], but has [8]}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [i, e] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 : tensor<8xf16>
  return
}

// -----

!t = tensor<8x8xf16>
func.func @transposed_result(%x: !t) {
  // expected-error @+1 {{expects the result's map to be the loops [0, 3]}}
  %o = ktir.attention(%x[i, d], %x[j, d], %x[j, e]) -> [e, i] for (i: 8, j: 8, d: 8, e: 8) dtype f16 scale 1.0 : !t
  return
}
