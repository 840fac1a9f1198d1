// RUN: ktir-opt %s --split-input-file --verify-diagnostics

func.func @fused_pair(%x: f16) -> (!spyreop.fp16_fused) {
  // expected-error @+1 {{the op 'spyreop.exx2_fused' is not supported}}
  %0 = spyreop.exx2_fused %x : f16 -> !spyreop.fp16_fused
  return
}

// -----

func.func @unknown_generic_op(%x: tensor<64xf16>) {
  // expected-error @+1 {{the op 'spyreop.slice_reduction' is not supported}}
  %0 = "spyreop.slice_reduction"(%x) <{reduction_kind = #spyreop.reduction_kind<add>}>
    : (tensor<64xf16>) -> tensor<64xf16>
  return
}

// -----

func.func @unknown_type() {
  // expected-error @+1 {{the type '!spyreop.df16_fused' is not supported}}
  %0 = tensor.empty() : tensor<4x!spyreop.df16_fused>
  return
}

// -----

func.func @gelu_of_f32(%x: f32) {
  // expected-error @+1 {{'spyreop.gelu' op expects f16 or !spyreop.df16, but has f32}}
  %0 = spyreop.gelu %x : f32
  return
}

// -----

func.func @tensor_operand(%x: tensor<4xf16>) {
  // expected-error @+1 {{expects f16 or !spyreop.df16 or f32, but has tensor<4xf16>}}
  %0 = spyreop.exp %x : tensor<4xf16>
  return
}

// -----

func.func @mixed_types(%x: f16, %y: !spyreop.df16) {
  // expected-error @+1 {{expects one type throughout, but has f16 and !spyreop.df16}}
  %0 = "spyreop.realdiv"(%x, %y) : (f16, !spyreop.df16) -> f16
  return
}

// -----

func.func @too_few_operands(%x: f16) {
  // expected-error @+1 {{op expects exactly 2 operands, but got 1}}
  %0 = "spyreop.realdiv"(%x) : (f16) -> f16
  return
}

// -----

func.func @missing_keyword(%i: i32) {
  // expected-error @+1 {{expected 'base', but found ','}}
  %0 = spyreop.idx32toaddr %i, %i, %i
  return
}

// -----

func.func @zero_beta(%x: f16) {
  // expected-error @+1 {{expects a beta that is not zero}}
  %0 = spyreop.softplus %x beta -0.0 threshold 1.0 : f16
  return
}

// -----

func.func @beta_is_a_value(%x: f16) {
  // expected-error @+1 {{expected a number, but found '%x'}}
  %0 = spyreop.softplus %x beta %x threshold 1.0 : f16
  return
}

// -----

func.func @wide_beta(%x: f16) {
  // expected-error @+1 {{expects beta to be an f32, but has 1.000000e+00 : f64}}
  %0 = "spyreop.softplus"(%x) {beta = 1.0, threshold = 1.0 : f32} : (f16) -> f16
  return
}

// -----

func.func @unknown_predicate(%x: f16) {
  // expected-error @+1 {{or 'lesserequal', but found 'ord'}}
  %0 = spyreop.compare <ord> %x, %x : f16
  return
}

// -----

func.func @predicate_is_a_number(%x: f16) {
  // expected-error @+1 {{greaterequal, lesserthan, lesserequal, but has 1 : i64}}
  %0 = "spyreop.compare"(%x, %x) {predicate = 1} : (f16, f16) -> f16
  return
}

// -----

func.func @df16_is_not_f16(%x: f16) {
  // expected-error @+1 {{'!spyreop.df16' vs 'f16'}}
  %0 = spyreop.exp %x : !spyreop.df16
  return
}

// -----

func.func @several_df16_numbers() {
  // expected-error @+1 {{expected one number of 16 bits for a constant of !spyreop.df16}}
  %0 = arith.constant dense<[1.0, 2.0]> : tensor<2x!spyreop.df16>
  return
}

// -----

func.func @stand_in() {
  // expected-error @+1 {{Spyre has no type 'tf32'}}
  %0 = tensor.empty() : tensor<4xtf32>
  return
}

// -----

func.func @device_in_a_function() {
  // expected-error @+1 {{expects to be directly inside a module}}
  ktdf_arch.device @d import("d.mlir")
  return
}

// -----

// expected-error @+1 {{the op 'ktdf_arch.memory' is not supported}}
%0 = ktdf_arch.memory {kind = "DDR"}

// -----

// expected-error @+1 {{expected the device's name, but found 'import'}}
ktdf_arch.device import("d.mlir")

// -----

// expected-error @+1 {{expected 'import' or a body, but found 'from'}}
ktdf_arch.device @d from("d.mlir")

// -----

// expected-error @+1 {{expects every other part of its text to be a string}}
"ktdf_arch.device"() {text = [1]} : () -> ()
