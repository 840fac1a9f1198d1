// DEFINE: %{opt} = ktir-opt --load-pass-plugin %S/Inputs/passes.py

// RUN: ktir-opt %s --cse -o %t && FileCheck %s < %t
// RUN: ktir-opt -cse < %s | FileCheck %s
// RUN: %{opt} %s --test-mark='count=3 label-text="a b" loud' --cse | FileCheck %s --check-prefixes=CHECK,MARK
// RUN: %{opt} %s --pass-pipeline='builtin.module(func.func(cse), test-mark{count=3 label-text="a b" loud=true})' | FileCheck %s --check-prefixes=CHECK,MARK
// MARK: test.mark = [3, "a b", true]
// CHECK: arith.addi
// CHECK-NOT: arith.addi
// CHECK: ktir.empty in ddr<0>

// RUN: ktir-opt %s --cse --pretty | diff %t -
// RUN: ktir-opt %s --mlir-print-op-generic | FileCheck %s --check-prefix=GENERIC
// GENERIC: "arith.addi"(
// GENERIC: "ktir.empty"()

// RUN: %{opt} %s --test-mark --cse --mlir-print-ir-after-all --mlir-print-op-generic --mlir-timing -o /dev/null 2>&1 | FileCheck %s --check-prefix=DUMP
// DUMP: IR Dump After test-mark
// DUMP: "ktir.empty"() {memory = #ktir.ddr<0 : i64>}
// DUMP: IR Dump After CSE
// DUMP: Execution time report
// DUMP: test-mark

// RUN: %{opt} %s --test-mark --cse --mlir-print-ir-after-all -o /dev/null 2>&1 | FileCheck %s --check-prefix=PRETTY
// PRETTY: IR Dump After test-mark
// PRETTY: ktir.empty in ddr<0>
// PRETTY: IR Dump After cse

// RUN: ktir-opt %s --mlir-print-debuginfo | FileCheck %s --check-prefix=LOC
// LOC: opt.mlir":{{[0-9]+}}:8)

// RUN: not %{opt} %s --test-refuse 2>&1 | FileCheck %s --check-prefix=REFUSE
// REFUSE: opt.mlir:{{[0-9]+}}:1: error: 'func.func' op is not welcome
// REFUSE-NEXT: func.func @twice

// RUN: not %{opt} %s --test-crash 2>&1 | FileCheck %s --check-prefix=CRASH
// CRASH-NOT: Traceback
// CRASH: error: the pass test-crash crashed with KeyError: 'lost' ({{.*}}passes.py:

// RUN: not %{opt} %s --test-corrupt 2>&1 | FileCheck %s --check-prefix=CORRUPT
// CORRUPT: error: block with no terminator

func.func @twice(%x: i32) -> (i32, i32) {
  %a = arith.addi %x, %x : i32
  %b = arith.addi %x, %x : i32
  return %a, %b : i32, i32
}

func.func @device() -> tensor<8xf16> {
  %x = ktir.empty in ddr<0> : tensor<8xf16>
  return %x : tensor<8xf16>
}
