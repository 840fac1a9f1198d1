// RUN: rm -rf %t && ktir-translate --to-superdsc %s -o %t
// RUN: FileCheck %s < %t/bundle_0/bundle.mlir
// RUN: ktir-translate --verify-superdsc %t

// A sum in LX, carried through two loops that step through 384 rows, 64 at a time.

// CHECK:      sdsc_filename="sdsc_0.json"
// CHECK:      scf.for %[[OUTER:[a-z0-9_]+]] = %c0 to %c2 step %c1
// CHECK:        scf.for %[[INNER:[a-z0-9_]+]] = %c0 to %c3 step %c1
// CHECK-NEXT:     affine.apply affine_map<(d0, d1) -> (d0 * 24576 + d1 * 8192)>(%[[OUTER]], %[[INNER]])
// CHECK:          sdsc_filename="sdsc_1.json"
// CHECK-NEXT:     sdsc_filename="sdsc_2.json"
// CHECK-NEXT:   }
// CHECK-NEXT: }
// CHECK:      sdsc_filename="sdsc_3.json"

!host = !torch.vtensor<[64,128],f16>
!x = tensor<64x128xf16, #ktir.sticks<2x64x64, [1, 0, 1]>>
!tall = tensor<384x128xf16, #ktir.sticks<2x384x64, [1, 0, 1]>>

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
