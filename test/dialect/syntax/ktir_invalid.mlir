// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// Mistakes in the syntax of the `ktir` ops.

func.func @unknown_loop(%x: tensor<8xf16>) {
  // expected-error @below {{'k' is not a loop of this op}}
  %0 = ktir.compute abs(%x[k]) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @unknown_loop_in_a_fold(%x: tensor<8xf16>) {
  // expected-error @below {{expected one of the loops (i), but found 'k'}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) cores(k / 2) : tensor<8xf16>
  return
}

// -----

func.func @loop_cut_twice(%x: tensor<8xf16>) {
  // expected-error @below {{expected each loop once at most}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) cores(i / 2, i / 2) : tensor<8xf16>
  return
}

// -----

func.func @loop_declared_twice(%x: tensor<8xf16>) {
  // expected-error @below {{the name 'i' is taken}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8, i: 2) : tensor<8xf16>
  return
}

// -----

func.func @clause_twice(%x: tensor<8xf16>) {
  // expected-error @below {{'in' is given twice}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) in lx<0> in ddr<0> : tensor<8xf16>
  return
}

// -----

func.func @constant_twice(%x: tensor<8xf16>) {
  // expected-error @below {{'a' is given twice}}
  %0 = ktir.compute abs(%x[i], a = 1, a = 2) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @two_indices(%x: tensor<8xf16>) {
  // expected-error @below {{an op has one index operand at most}}
  %0 = ktir.compute abs(%x[%x[i], %x[i]]) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @empty_subscript(%x: tensor<8xf16>) {
  // expected-error @below {{expected a sum of loops}}
  %0 = ktir.compute abs(%x[i,]) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @mask_without_a_number(%x: tensor<8xf16>) {
  // expected-error @below {{expected a number, but found 'zero'}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) mask zero : tensor<8xf16>
  return
}

// -----

func.func @undefined_operand(%x: tensor<8xf16>) {
  // expected-error @below {{the type of %y is not known here}}
  %0 = ktir.compute abs(%y[i]) -> [i] for (i: 8) : tensor<8xf16>
  return
}

// -----

func.func @too_many_types(%x: tensor<8xf16>) {
  // expected-error @below {{expected 1 types, but found 2}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : (tensor<8xf16>, tensor<8xf16>) -> tensor<8xf16>
  return
}

// -----

func.func @no_result_type(%x: tensor<8xf16>) {
  %0 = ktir.empty
  // expected-error @below {{expected ':' and the type of the result}}
  %1 = ktir.empty
  return
}

// -----

func.func @no_yield(%x: tensor<8xf16>) {
  ktir.kernel {
    %0 = ktir.compute abs(%x[i]) -> [i] for (i: 8) : tensor<8xf16>
  // expected-error @below {{expected 'ktir.yield' before the end of the region}}
  }
  return
}

// -----

func.func @sticks_without_sizes(%x: tensor<8xf16>) {
  // expected-error @below {{expected sizes such as 4x64x64}}
  %0 = ktir.empty : tensor<8xf16, #ktir.sticks<[0, 0]>>
  return
}
