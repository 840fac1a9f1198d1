// RUN: ktir-opt %s --split-input-file --verify-diagnostics

// Device tensor types, layouts and folds that cannot be read.

func.func @dynamic_size() {
  // expected-error @below {{expects a device tensor with static, positive sizes}}
  %0 = ktir.empty : tensor<?xf16>
  return
}

// -----

func.func @no_elements() {
  // expected-error @below {{expects a device tensor with static, positive sizes}}
  %0 = ktir.empty : tensor<0xf16>
  return
}

// -----

func.func @unknown_format() {
  // expected-error @below {{not f64}}
  %0 = ktir.empty : tensor<4xf64>
  return
}

// -----

func.func @foreign_encoding() {
  // expected-error @below {{expects a #ktir.layout encoding}}
  %0 = ktir.empty : tensor<4xf16, "sticks">
  return
}

// -----

func.func @layout_without_dims() {
  // expected-error @below {{expects dims to be a list of integers}}
  %0 = ktir.empty : tensor<4x64xf16, #ktir.layout<{device_size = [1, 4, 64]}>>
  return
}

// -----

func.func @layout_without_sizes() {
  // expected-error @below {{expects device_size to be a list of integers}}
  %0 = ktir.empty : tensor<4x64xf16, #ktir.layout<{dims = [1, 0, 1]}>>
  return
}

// -----

func.func @layout_too_small() {
  // expected-error @below {{layout holds 3 of the 4 in dim 0}}
  %0 = ktir.empty : tensor<4x64xf16, #ktir.sticks<1x3x64, [1, 0, 1]>>
  return
}

// -----

func.func @padding_without_value() {
  // expected-error @below {{expects padding to be a list of [dim, value] pairs}}
  %0 = ktir.empty : tensor<4x64xf16, #ktir.layout<{device_size = [1, 4, 64], dims = [1, 0, 1], padding = [1]}>>
  return
}

// -----

func.func @fold_of_other_kind(%x: tensor<4xf16>) {
  // expected-error @below {{expects fold to be #ktir.fold, not 2}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = 2} : tensor<4xf16>
  return
}

// -----

func.func @fold_factors_not_integers(%x: tensor<4xf16>) {
  // expected-error @below {{expects fold factors to be a list of integers}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<["all"], affine_map<(d0, d1, d2, d3) -> (d0)>>} : tensor<4xf16>
  return
}

// -----

func.func @fold_over_too_many_cores(%x: tensor<4xf16>) {
  // expected-error @below {{expects fold factors from 1 up to [32, 1, 1, 65535], not [64, 1, 1, 1]}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<[64, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0)>>} : tensor<4xf16>
  return
}

// -----

func.func @fold_of_other_loops(%x: tensor<4xf16>) {
  // expected-error @below {{expects a fold from (core, corelet, row, time) to 1 loops}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<[2, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0, 0)>>} : tensor<4xf16>
  return
}

// -----

func.func @fold_shifted(%x: tensor<4xf16>) {
  // expected-error @below {{has a fold that does not count through its slices once each}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<[2, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 + 1)>>} : tensor<4xf16>
  return
}

// -----

func.func @fold_repeats_a_slice(%x: tensor<4xf16>) {
  // expected-error @below {{has a fold that does not count through its slices once each}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<[4, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 mod 2)>>} : tensor<4xf16>
  return
}

// -----

func.func @staggered_float16() {
  // expected-error @below {{only float32 in whole pairs of sticks can be staggered}}
  %0 = ktir.empty : tensor<64xf16, #ktir.sticks<1x64, [0, 0], staggered>>
  return
}

// -----

func.func @fold_without_a_map(%x: tensor<4xf16>) {
  // expected-error @below {{expects a #ktir.fold with an affine map}}
  %0 = ktir.compute abs(%x[i]) -> [i] for (i: 4) {fold = #ktir.fold<[1, 1, 1, 1], 2>} : tensor<4xf16>
  return
}
