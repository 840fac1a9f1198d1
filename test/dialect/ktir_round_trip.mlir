// RUN: ktir-opt %s | FileCheck %s
// RUN: ktir-opt %s --mlir-print-op-generic | ktir-opt --mlir-print-debuginfo | ktir-opt | FileCheck %s
// RUN: ktir-opt %s --mlir-print-op-generic --mlir-print-local-scope | FileCheck %s --check-prefix=GENERIC
// RUN: ktir-opt %s --cse --canonicalize | FileCheck %s --check-prefix=PURE

// CHECK: !f32_4x100_staggered_padded = tensor<4x100xf32, #ktir.sticks<4x4x32, [1, 0, 1], staggered, padding(1 = -inf)>>
// CHECK: !f32_4_sparse = tensor<4xf32, #ktir.sticks<1x4x32, [-1, 0, -1]>>
!wide = tensor<4x100xf32, #ktir.sticks<4x4x32, [1, 0, 1], staggered, padding(1 = -inf)>>
!sparse = tensor<4xf32, #ktir.sticks<1x4x32, [-1, 0, -1]>>
!host = !torch.vtensor<[4,100],f16>
!rows = !torch.vtensor<[2],si64>

// CHECK-LABEL: func.func @graph
// CHECK-NEXT: %0 = ktir.upload %arg0 resident fill 0.0 : tensor<4x100x!ktir.dl16>
// CHECK-NEXT: %1 = ktir.upload %arg1 limit 4 : tensor<2xi32>
// CHECK-NEXT: %2 = ktir.empty {my.note = "ktir.yield {0}"} : tensor<4x100xf16>
// CHECK-NEXT: %3 = ktir.compute identity(%0[i + 1, j]) into %2[%1[i], j] for (i: 2, j: 100) : tensor<4x100xf16>
// CHECK-NEXT: ktir.write_back %3 to %arg0[%arg1] dim 0
// CHECK-NEXT: ktir.write_back %3 to %arg0 dim 0 range [1, 3]
// CHECK-NEXT: %4 = ktir.download %3 : !torch.vtensor<[4,100],f16>
// GENERIC-LABEL: sym_name = "graph"
// GENERIC: %[[X:[0-9]+]] = "ktir.upload"
// GENERIC-NEXT: %[[ROWS:[0-9]+]] = "ktir.upload"
// GENERIC-NEXT: %[[EMPTY:[0-9]+]] = "ktir.empty"
// GENERIC-NEXT: "ktir.compute"(%[[X]], %[[ROWS]], %[[EMPTY]]) {maps = [affine_map<(d0, d1) -> (d0 + 1, d1)>, affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1)[s0] -> (s0, d1)>],
// GENERIC-SAME: operandSegmentSizes = array<i32: 1, 1, 1>, opfunc = "identity", sizes = [2, 100]}
func.func @graph(%host: !host, %picks: !rows) -> !host {
  %x = ktir.upload %host fill 0 resident : tensor<4x100x!ktir.dl16>
  %rows = ktir.upload %picks limit 4 : !rows -> tensor<2xi32>
  %empty = ktir.empty {my.note = "ktir.yield {0}"} : tensor<4x100xf16>
  %y = ktir.compute identity(%x[1 + row, column]) into %empty[%rows[row], column] for (row: 2, column: 100)
  ktir.write_back %y to %host[%picks] dim 0
  ktir.write_back %y to %host dim 0 range [1, 3]
  %result = ktir.download %y : !host
  return %result : !host
}

// CHECK-LABEL: func.func @planned
// CHECK-NEXT: ktir.compute mean(%arg0[i, j], scaling_factor = 0.01) -> [i] for (i: 4, reduce j: 100)
// CHECK-SAME: mask 0.0 plan(lane j, staggered)
// CHECK-NEXT: cores(i / 2, j / 4) trips(i / 2) in lx<128> : !f32_4_sparse
// GENERIC-LABEL: sym_name = "planned"
// GENERIC-NEXT: ^bb0(%arg{{[0-9]+}}: tensor<4x100xf32,
// GENERIC-SAME: #ktir.layout<{device_size = [4, 4, 32], dims = [1, 0, 1], padding = {{\[}}[1, 0xFFF0000000000000 : f64]], staggered = true}>
// GENERIC-NEXT: constants = {scaling_factor = 1.000000e-02 : f64}
// GENERIC-SAME: fold = #ktir.fold<[8, 1, 1, 2], affine_map<(d0, d1, d2, d3) -> (d0 floordiv 4 + d3 * 2, d0 mod 4)>>
// GENERIC-SAME: mask = 0.000000e+00 : f64, memory = #ktir.lx<128 : i64>
// GENERIC-SAME: opfunc = "mean", plan = #ktir.plan<1 : i64, true, false>, reduced = [1], sizes = [4, 100]}
// PURE-LABEL: func.func @planned
// PURE-NEXT: return
func.func @planned(%x: !wide) {
  %unused = ktir.compute mean(%x[i, j], scaling_factor = 1e-2) -> [i] for (i: 4, reduce j: 100)
      in lx<128> cores(i / 2, j / 4) trips(i / 2) plan(lane j, staggered) mask 0.0 : !sparse
  return
}

// CHECK-LABEL: func.func @nest
// CHECK-NEXT: %0:2 = ktir.kernel attributes {my.note} {
// CHECK-NEXT:   %1:2 = ktir.time_loop 2 carrying(%arg2 = %arg1) {
// CHECK-NEXT:     %2:2 = ktir.time_loop 4 carrying(%arg3 = %arg2) {
// CHECK-NEXT:       %3 = ktir.compute neg(%arg0[i + t0 * 32 - t1 * 8 + 24]) -> [i] for (i: 8) : tensor<8xf16>
// CHECK-NEXT:       %4 = ktir.compute add(%arg3[i], %3[i]) -> [i] for (i: 8) : tensor<8xf16>
// CHECK-NEXT:       ktir.yield %4, %3
// CHECK-NEXT:     }
// CHECK-NEXT:     ktir.yield %2#0, %2#1
// GENERIC-LABEL: sym_name = "nest"
// GENERIC: affine_map<(d0)[s0, s1, s2] -> (d0 + s1 * 32 - s2 * 8 + 24)>
func.func @nest(%x: tensor<64xf16>, %zero: tensor<8xf16>) -> tensor<8xf16> {
  %sum, %last = ktir.kernel attributes {my.note} {
    %outer:2 = ktir.time_loop 2 carrying(%a = %zero) {
      %inner:2 = ktir.time_loop 4 carrying(%b = %a) {
        %part = ktir.compute neg(%x[i + 32 * t0 - 8 * t1 + 24]) -> [i] for (i: 8) : tensor<8xf16>
        %next = ktir.compute add(%b[i], %part[i]) -> [i] for (i: 8) : tensor<8xf16>
        ktir.yield %next, %part
      }
      ktir.yield %inner#0, %inner#1 : tensor<8xf16>, tensor<8xf16>
    }
    ktir.yield %outer, %outer#1
  }
  return %sum : tensor<8xf16>
}

// What the syntax would change stays generic, and then its type is stated where it is used.
// CHECK-LABEL: func.func @unusual
// CHECK-NEXT: %0 = "ktir.compute"(%arg0) {
// CHECK: reduced = []
// CHECK: ktir.compute abs(%0[i]) -> [i] for (i: 8) {fold = #ktir.fold<[2, 1, 1, 1], affine_map<(d0, d1, d2, d3) -> (d0 mod 2)>>}
// CHECK-NEXT: : tensor<8xf16> -> tensor<8xf16>
func.func @unusual(%x: tensor<8xf16>) -> tensor<8xf16> {
  %a = ktir.compute neg(%x[i]) -> [i] for (i: 8) {reduced = []} : tensor<8xf16>
  %b = ktir.compute abs(%a[i]) -> [i] for (i: 8)
      {fold = #ktir.fold<[2, 1, 1, 1], affine_map<(core, corelet, row, time) -> (core mod 2)>>} : tensor<8xf16>
  return %b : tensor<8xf16>
}

// CHECK-LABEL: func.func @counter
// CHECK-NEXT: ktir.assign %arg0 to %arg1
// GENERIC-LABEL: sym_name = "counter"
// GENERIC-NEXT: ^bb0(%[[COUNT:[a-z0-9]+]]: {{.*}}, %[[STEPS:[a-z0-9]+]]:
// GENERIC-NEXT: "ktir.assign"(%[[COUNT]], %[[STEPS]])
// PURE-LABEL: func.func @counter
// PURE-NEXT: ktir.assign
func.func @counter(%count: !rows, %steps: !rows) {
  ktir.assign %count to %steps
  return
}

// CHECK-LABEL: func.func @loops
// CHECK-NEXT: %0 = ktir.buffer 1024 bytes of f16 in ddr at 256 resident
// CHECK-NEXT: ktir.copy_in %arg0 to %0 dci([4, 64] host [100, 1] device [64, 1], [4, 36] host [100, 1] + 64 device [64, 1] + 256) fill -inf
// CHECK-NEXT: ktir.launch @"odd name"(%0, %0) kernel 3
// CHECK-NEXT: ktir.copy_back %0 to %arg0[%arg1] dci([4, 100] host [100, 1] device [128, 1]) dim 0
// CHECK-NEXT: %1 = ktir.copy_out %0 dci([4, 100] host [100, 1] device [128, 1]) : !torch.vtensor<[4,100],f16>
// GENERIC: {device_offset = 256 : i64, device_strides = [64, 1], host_offset = 64 : i64, host_strides = [100, 1], sizes = [4, 36]}
// PURE-LABEL: func.func @loops
// PURE: ktir.copy_in
// PURE: ktir.launch
// PURE: ktir.copy_back
func.func @loops(%host: !host, %rows: !rows) -> !host {
  %p = ktir.buffer 1024 bytes of f16 in ddr at 256 resident
  ktir.copy_in %host to %p dci([4, 64] host [100, 1] device [64, 1], [4, 36] host [100, 1] + 64 device [64, 1] + 256) fill -inf
  ktir.launch @"odd name"(%p, %p) kernel 3
  ktir.copy_back %p to %host[%rows] dci([4, 100] host [100, 1] device [128, 1]) dim 0
  %result = ktir.copy_out %p dci([4, 100] host [100, 1] device [128, 1]) : !host
  return %result : !host
}

func.func @"odd name"(%source: index, %result: index) attributes {grid = [32]} {
  return
}
