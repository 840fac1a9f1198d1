// RUN: ktir-opt %s --split-input-file --verify-diagnostics | FileCheck %s
// RUN: not ktir-opt %s --split-input-file 2>&1 | FileCheck %s --check-prefix=PLAIN

func.func @undeclared() -> i32 {
  // expected-error @+1 {{use of undeclared SSA value name}}
  return %missing : i32
  // PLAIN: opt_diagnostics.mlir:6:10: error: use of undeclared SSA value name
}

// -----

// CHECK: func.func @later_parts_still_run
func.func @later_parts_still_run() {
  return
}

// -----

func.func @wrong_type(%x: f32) -> i32 {
  // expected-error-re @below {{type of return operand {{[0-9]}}}}
  return %x : f32
}

// -----

// expected-error @below {{ktir.stage must be one of}}
module attributes {ktir.stage = "later"} {}
