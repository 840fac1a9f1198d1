// RUN: ktir-opt %s --split-input-file --ktir-lower-to-loops | FileCheck %s

!host = !torch.vtensor<[8,100],f16>
!dense = tensor<8x100xf16, #ktir.sticks<2x8x64, [1, 0, 1]>>

// CHECK-LABEL: ktir.case = "through_lx"
// CHECK-SAME: ktir.stage = "loops"
// CHECK: %[[X:.+]] = ktir.buffer 2048 bytes of f16 in ddr at 0
// CHECK: ktir.copy_in %arg0 to %[[X]]
// CHECK: %[[LX:.+]] = ktir.buffer 512 bytes of f16 in lx at 128
// CHECK: %[[Y:.+]] = ktir.buffer {{.+}} at 2048
// CHECK: ktir.launch @exp_0(%[[X]], %[[LX]], %[[Y]]) kernel 0
// CHECK-NEXT: ktir.copy_out %[[Y]]
// CHECK: func.func @exp_0(%arg0: index, %arg1: index, %arg2: index) attributes {grid = [4]}
// CHECK: ktdp.construct_memory_view %arg0, sizes: [2, 8, 64], strides: [512, 64, 1]
// CHECK: ktir.span = 2048 : i64
// CHECK: memory_space<global>
// CHECK: %[[CORE:.+]] = ktdp.get_compute_tile_id
// CHECK: %[[ROW:.+]] = arith.muli %[[CORE]], %c2
// CHECK: ktdp.construct_access_tile %{{.+}}[%c0, %[[ROW]], %c0]
// CHECK: -> !ktdp.access_tile<2x2x64xindex>
// CHECK: ktdp.construct_memory_view %arg1, sizes: [2, 2, 64], strides: [128, 64, 1]
// CHECK: memory_space<ct_local>
// CHECK: ktir.real =
// CHECK: ktir.slice =
// CHECK: arith.extf
// CHECK: math.exp
// CHECK: arith.truncf
// CHECK: ktir.opfunc = "exp"
// CHECK: arith.negf
// CHECK: ktir.opfunc = "neg"
module attributes {ktir.case = "through_lx", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = ktir.upload %host in ddr<0> : !dense
    %y = ktir.kernel {
      %e = ktir.compute exp(%x[i, j]) -> [i, j] for (i: 8, j: 100) cores(i / 4) in lx<128> : !dense
      %y = ktir.compute neg(%e[i, j]) -> [i, j] for (i: 8, j: 100) cores(i / 4) in ddr<2048> : !dense
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[64,64],f16>
!rows = tensor<64x64xf16, #ktir.sticks<1x64x64, [1, 0, 1]>>

// Every core reads the row that core 0 has just stored, so a launch must end between the two.
// CHECK-LABEL: ktir.case = "hazard_and_sharing"
// CHECK: ktir.launch @sub_0({{.+}})
// CHECK: ktir.launch @sub_0({{.+}})
// CHECK: func.func @sub_0(%arg0: index, %arg1: index)
// CHECK-NOT: func.func
module attributes {ktir.case = "hazard_and_sharing", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = ktir.upload %host in ddr<0> : !rows
    %z = ktir.kernel {
      %y = ktir.compute sub(%x[i, j], %x[0, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) in ddr<8192> : !rows
      %z = ktir.compute sub(%y[i, j], %y[0, j]) -> [i, j] for (i: 64, j: 64) cores(i / 4) in ddr<16384> : !rows
      ktir.yield %z
    }
    %result = ktir.download %z : !host
    return %result : !host
  }
}

// -----

!host = !torch.vtensor<[8,100],f32>
!host_sums = !torch.vtensor<[8],f32>
!dense = tensor<8x100x!ktir.dl16, #ktir.sticks<2x8x64, [1, 0, 1]>>
!sparse = tensor<8x!ktir.dl16, #ktir.sticks<1x8x64, [-1, 0, -1]>>

// CHECK-LABEL: ktir.case = "masked_split_mean"
// CHECK: func.func @mean_0({{.+}}) attributes {grid = [8]}
// CHECK: ktir.format = "dl16"
// CHECK: %[[HALF:.+]] = arith.remui
// Only lane 0 of the sparse result is written.
// CHECK: sizes: [8], strides: [64]
// CHECK: linalg.fill
// CHECK: iterator_types = ["parallel", "reduction", "reduction"]
// CHECK: %[[REAL:.+]] = arith.cmpi slt, %{{.+}}, %c100
// CHECK: arith.select %[[REAL]]
// CHECK: ktdp.inter_tile_produce
// CHECK: %[[SUM:.+]] = ktdp.inter_tile_reduce
// CHECK: %[[LAST:.+]] = arith.cmpi eq, %[[HALF]], %c1
// CHECK: scf.if %[[LAST]]
// CHECK: arith.mulf %[[SUM]]
// CHECK: arith.truncf {{.+}} {ktir.format = "dl16"}
// CHECK: ktdp.store
module attributes {ktir.case = "masked_split_mean", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host_sums {
    %x = ktir.upload %host in ddr<0> : !dense
    %y = ktir.kernel {
      %y = ktir.compute mean(%x[i, j], scaling_factor = 0.01) -> [i] for (i: 8, reduce j: 100) mask 0.0 cores(i / 4, j / 2) in ddr<2048> : !sparse
      ktir.yield %y
    }
    %result = ktir.download %y : !host_sums
    return %result : !host_sums
  }
}

// -----

!host = !torch.vtensor<[128,64],f16>
!rows = tensor<128x64xf16, #ktir.sticks<1x128x64, [1, 0, 1]>>
!columns = tensor<128x64xf16, #ktir.sticks<2x64x64, [0, 1, 0]>>

// CHECK: #[[NEXT:.+]] = affine_map<(d0)[s0] -> ({{.+}} * 4096 + s0)>
// CHECK-LABEL: ktir.case = "restickify_in_a_time_loop"
// CHECK: scf.for %[[TRIP:.+]] = %c0 to %c2 step %c1
// CHECK-NEXT: %[[FROM:.+]] = affine.apply #[[NEXT]](%[[TRIP]])
// CHECK-NEXT: %[[TO:.+]] = affine.apply #[[NEXT]](%[[TRIP]])
// CHECK-NEXT: ktir.launch @{{.+}}(%[[FROM]], %[[TO]])
// CHECK: sizes: [1, 1, 64, 64], strides: [4096, 8192, 1, 64]
// CHECK: %[[BITS:.+]] = ktdp.load
// CHECK: sizes: [1, 1, 64, 64], strides: [4096, 4096, 64, 1]
// CHECK-NOT: ktir.real
// CHECK: ktdp.store %[[BITS]],
module attributes {ktir.case = "restickify_in_a_time_loop", ktir.stage = "scratchpad"} {
  func.func @main(%host: !host {ktir.name = "x"}) -> !host {
    %x = ktir.upload %host in ddr<0> : !rows
    %y = ktir.kernel {
      %y = ktir.time_loop 2 {
        %y = ktir.compute ReStickifyOpHBM(%x[i, j]) -> [i, j] for (i: 128, j: 64) cores() trips(i / 2) in ddr<16384> : !columns
        ktir.yield %y
      }
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}

// -----

!host_cache = !torch.vtensor<[16,64],f16>
!host_new = !torch.vtensor<[4,64],f16>
!host_rows = !torch.vtensor<[2],si64>
!cache = tensor<16x64xf16, #ktir.sticks<16x1x64, [0, 1, 1]>>
!new = tensor<4x64xf16, #ktir.sticks<1x4x64, [1, 0, 1]>>
!rows = tensor<2xi32, #ktir.sticks<1x2x32, [-1, 0, -1]>>

// CHECK-LABEL: ktir.case = "scatter_of_a_slice"
// CHECK: %[[CACHE:.+]] = ktir.buffer {{.+}} of f16 in ddr at 0 resident
// CHECK: ktir.copy_in %arg2 {{.+}} limit 16
// CHECK: ktir.launch @{{.+}}(%{{.+}}, %{{.+}}, %[[CACHE]])
// CHECK-NEXT: ktir.copy_back %[[CACHE]] to %arg0[%arg2] {{.+}} dim 0
// The slice's offset of two rows is in the anchor, not in the pointer.
// CHECK: %[[NEW:.+]] = ktdp.construct_memory_view %arg0, sizes: [4, 1, 64]
// CHECK: %[[ROW:.+]] = arith.addi %{{.+}}, %c2
// CHECK: ktdp.construct_access_tile %[[NEW]][%[[ROW]], %c0, %c0]
// CHECK: %[[TARGET:.+]] = ktdp.construct_indirect_access_tile
// CHECK: [ind(
// CHECK: memref<16x1x64xf16>, memref<2xi32>
// CHECK: ktdp.store %{{.+}}, %[[TARGET]]
module attributes {ktir.case = "scatter_of_a_slice", ktir.stage = "scratchpad"} {
  func.func @main(
      %state: !host_cache {ktir.name = "cache", ktir.kind = "buffer"},
      %values: !host_new {ktir.name = "values"}, %places: !host_rows {ktir.name = "places"}) {
    %cache = ktir.upload %state resident in ddr<0> : !cache
    %new = ktir.upload %values in ddr<2048> : !new
    %rows = ktir.upload %places limit 16 in ddr<4096> : !rows
    %updated = ktir.kernel {
      %updated = ktir.compute identity(%new[i + 2, j]) into %cache[%rows[i], j] for (i: 2, j: 64) cores(i / 2) in ddr<0> : !cache
      ktir.yield %updated
    }
    ktir.write_back %updated to %state[%places] dim 0
    return
  }
}

// -----

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!tall = tensor<384x128xf16, #ktir.sticks<2x384x64, [1, 0, 1]>>

// The loops carry nothing: the sum is updated in its buffer.
// CHECK-LABEL: ktir.case = "nest_carries_a_sum"
// CHECK: %[[SUM:.+]] = ktir.buffer {{.+}} in lx at 0
// CHECK: ktir.launch @identity_{{[0-9]+}}(%{{.+}}, %[[SUM]])
// CHECK: scf.for %[[OUTER:.+]] = %c0{{.*}} to %c2
// CHECK: scf.for %[[INNER:.+]] = %c0{{.*}} to %c3
// CHECK-NEXT: %[[ROWS:.+]] = affine.apply #{{.+}}(%[[OUTER]], %[[INNER]])
// CHECK-NEXT: ktir.launch @exp_{{[0-9]+}}(%[[ROWS]], {{.*}}%[[SUM]])
// CHECK: ktir.launch @neg_{{[0-9]+}}(%[[SUM]], %{{.+}})
module attributes {ktir.case = "nest_carries_a_sum", ktir.stage = "scratchpad"} {
  func.func @main(%a: !torch.vtensor<[384,128],f16> {ktir.name = "x"}) -> !host {
    %x = ktir.upload %a in ddr<0> : !tall
    %y = ktir.kernel {
      %first = ktir.compute identity(%x[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<0> : !x
      %outer = ktir.time_loop 2 carrying(%p = %first) {
        %inner = ktir.time_loop 3 carrying(%q = %p) {
          %e = ktir.compute exp(%x[i + 192 * t0 + 64 * t1, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<4096> : !x
          %next = ktir.compute add(%q[i, j], %e[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in lx<0> : !x
          ktir.yield %next
        }
        ktir.yield %inner
      }
      %y = ktir.compute neg(%outer[i, j]) -> [i, j] for (i: 64, j: 128) cores(i / 4) in ddr<98304> : !x
      ktir.yield %y
    }
    %result = ktir.download %y : !host
    return %result : !host
  }
}
