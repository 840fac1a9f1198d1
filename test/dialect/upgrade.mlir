// RUN: ktir-opt %s --split-input-file --verify-diagnostics | FileCheck %s

// Text as release 0.1.0 wrote it: generic, with numbers for kernels and time loops.

!x = tensor<8x64xf16, #ktir.layout<{device_size = [1, 8, 64], dims = [1, 0, 1]}>>
#same = affine_map<(d0, d1) -> (d0, d1)>
#tiled = #ktir.fold<[2, 1, 1, 2], affine_map<(d0, d1, d2, d3) -> (d0 + d3 * 2, 0)>>

// CHECK: %[[X:.+]] = ktir.empty in ddr<0>
// CHECK-NEXT: %[[Y:.+]] = ktir.kernel {
// CHECK-NEXT:   %[[WHOLE:.+]] = ktir.time_loop 2 {
// CHECK-NEXT:     %[[E:.+]] = ktir.compute exp(%[[X]][i, j]) {{.+}} trips(i / 2) in lx<128>
// CHECK-NEXT:     %[[N:.+]] = ktir.compute neg(%[[E]][i, j]) {{.+}} in ddr<1024>
// CHECK-NEXT:     ktir.yield %[[N]]
// CHECK-NEXT:   }
// CHECK-NEXT:   ktir.yield %[[WHOLE]]
// CHECK-NEXT: }
// CHECK-NEXT: ktir.kernel {
// CHECK-NEXT:   ktir.compute abs(%[[Y]][i, j]) {{.+}} plan(lane j) :
func.func @main() -> !x {
  %x = "ktir.empty"() {memory = {space = "ddr", address = 0}} : () -> !x
  %e = "ktir.compute"(%x) {
    opfunc = "exp", sizes = [8, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
    fold = #tiled, loop = 3, kernel = 0, memory = {space = "lx", address = 128}
  } : (!x) -> !x
  %n = "ktir.compute"(%e) {
    opfunc = "neg", sizes = [8, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
    fold = #tiled, loop = 3, kernel = 0, memory = {space = "ddr", address = 1024}
  } : (!x) -> !x
  %a = "ktir.compute"(%n) {
    opfunc = "abs", sizes = [8, 64], maps = [#same, #same], operandSegmentSizes = array<i32: 1, 0, 0>,
    plan = {lane = 1}, kernel = 1
  } : (!x) -> !x
  return %a : !x
}

// -----

func.func @kernel_is_interrupted(%x: tensor<8xf16>) {
  %a = ktir.compute abs(%x[i]) -> [i] for (i: 8) {kernel = 0} : tensor<8xf16>
  %b = ktir.compute abs(%a[i]) -> [i] for (i: 8) {kernel = 1} : tensor<8xf16>
  // expected-error @below {{has kernel = 0, which must number one run of adjacent ops}}
  %c = ktir.compute abs(%b[i]) -> [i] for (i: 8) {kernel = 0} : tensor<8xf16>
  return
}
