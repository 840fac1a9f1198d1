// Printed text is read and printed again, and every syntax gives one module.
// RUN: ktir-opt %s --print-upstream | ktir-opt --print-upstream | FileCheck %s
// RUN: ktir-opt %s --mlir-print-op-generic > %t.generic
// RUN: ktir-opt %s --print-upstream | ktir-opt --mlir-print-op-generic | diff %t.generic -
// RUN: ktir-opt %t.generic > %t.custom
// RUN: ktir-opt %t.custom --mlir-print-op-generic | diff %t.generic -
// RUN: FileCheck %s --check-prefix=PLAIN < %t.custom

// CHECK-LABEL: func.func @casts(%h: f16)
// CHECK-NEXT: %v0 = spyreop.numeric_cast %h {kind = "dl16tofp32"} : f16 -> f32
// CHECK-NEXT: spyreop.identity %v0 : f32
func.func @casts(%h: f16) {
  %0 = spyreop.numeric_cast %h {kind = "dl16tofp32"} : f16 -> f32
  %1 = spyreop.identity %0 : f32
  return
}

// CHECK-LABEL: func.func @functions(%x: f32, %h: f16)
// CHECK-NEXT: %v0 = spyreop.exp %x {note = "spyreop.other"} : f32
// CHECK-NEXT: spyreop.sqrt %v0 : f32
// CHECK-NEXT: spyreop.rsqrt %x : f32
// CHECK-NEXT: spyreop.reciprocal %x : f32
// CHECK-NEXT: spyreop.realdiv %x, %v0 : f32
// CHECK-NEXT: spyreop.sigmoid %x : f32
// CHECK-NEXT: spyreop.silu %x : f32
// CHECK-NEXT: spyreop.gelu %h : f16
// CHECK-NEXT: spyreop.softplus %h beta -5.000000e-01 threshold 2.000000e+01 : f16
// CHECK-NEXT: %v9 = spyreop.compare <lesserequal> %x, %v0 : f32
// CHECK-NEXT: spyreop.select %v9, %x, %v0 : f32
// CHECK-NEXT: spyreop.constant 1.500000e+00 : f16
func.func @functions(%x: f32, %h: f16) {
  %0 = spyreop.exp %x {note = "spyreop.other"} : f32
  %1 = spyreop.sqrt %0 : f32
  %2 = spyreop.rsqrt %x : f32
  %3 = spyreop.reciprocal %x : f32
  %4 = spyreop.realdiv %x, %0 : f32
  %5 = spyreop.sigmoid %x : f32
  %6 = spyreop.silu %x : f32
  %7 = spyreop.gelu %h : f16
  %8 = spyreop.softplus %h beta -0.5 threshold 2.0e1 : f16
  %9 = spyreop.compare <lesserequal> %x, %0 : f32
  %10 = spyreop.select %9, %x, %0 : f32
  %11 = spyreop.constant 1.5 : f16
  return
}

// CHECK-LABEL: func.func @layer_norm(
// CHECK-NEXT: %[[MEAN:.+]], %[[SQUARES:.+]] = spyreop.exx2 %x : f16
// CHECK-NEXT: %[[SCALE:.+]] = spyreop.layernormscale %[[MEAN]] squares %[[SQUARES]] : f16
// CHECK-NEXT: spyreop.layernormnorm %x squares %[[MEAN]] scale %[[SCALE]] weight %w bias %b : f16
func.func @layer_norm(%x: f16, %w: f16, %b: f16) {
  %means:2 = spyreop.exx2 %x : f16
  %scale = spyreop.layernormscale %means#0 squares %means#1 : f16
  %y = spyreop.layernormnorm %x squares %means#0 scale %scale weight %w bias %b : f16
  return
}

// CHECK-LABEL: func.func @integers(
// CHECK: %v0 = spyreop.addi32toi32 %i, %j{{$}}
// CHECK: %v1 = spyreop.muli32toi32 %i, %v0{{$}}
// CHECK: spyreop.idx32toaddr %i base %v0 stride %v1{{$}}
// CHECK: spyreop.addi64toi64 %n, %n{{$}}
func.func @integers(%i: i32, %j: i32, %n: i64) {
  %0 = spyreop.addi32toi32 %i, %j
  %1 = spyreop.muli32toi32 %i, %0
  %2 = spyreop.idx32toaddr %i base %0 stride %1
  %3 = spyreop.addi64toi64 %n, %n
  return
}

// CHECK-LABEL: func.func @generic_with_properties(
// CHECK-NEXT: spyreop.softplus %h beta 1.000000e+00 threshold 4.000000e+00 {note} : f16
// CHECK-NEXT: spyreop.compare <notequal> %h, %h : f16
func.func @generic_with_properties(%h: f16) {
  %0 = "spyreop.softplus"(%h) <{beta = 1.0 : f32, threshold = 4.0 : f32}> {note} : (f16) -> f16
  %1 = "spyreop.compare"(%h, %h) <{predicate = #spyreop.compare_predicate<notequal>}>
    : (f16, f16) -> f16
  return
}

// 1.0007 is nearer to 1 than to DF16's next value, although a float of one more bit rounds it up.
// CHECK-LABEL: func.func @df16(%tf32: !spyreop.df16, %m: memref<?x64x!spyreop.df16>)
// CHECK-NEXT: spyreop.gelu %tf32 : !spyreop.df16
// CHECK-NEXT: arith.extf %tf32 : !spyreop.df16 to f32
// CHECK-NEXT: arith.constant 1.000000e+00 : !spyreop.df16
// CHECK-NEXT: arith.constant -8.5731{{.*}}e+09 : !spyreop.df16
// CHECK-NEXT: arith.constant dense<0x7E00> : tensor<4x!spyreop.df16>
// PLAIN: func.func @df16(%arg0: !spyreop.df16
!half = !spyreop.df16
func.func @df16(%tf32: !half, %m: memref<?x64x!spyreop.df16>) {
  %0 = spyreop.gelu %tf32 : !spyreop.df16
  %1 = arith.extf %tf32 : !half to f32
  %one = arith.constant 1.0007 : !half
  %least = arith.constant 0xFC00 : !spyreop.df16
  %nan = arith.constant dense<0x7E00> : tensor<4x!spyreop.df16>
  return
}
