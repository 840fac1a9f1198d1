// RUN: not ktir-translate --verify-ktir %s 2> %t && FileCheck %s < %t
// RUN: grep -c error: %t | FileCheck %s --check-prefix=COUNT
// COUNT: {{^}}11{{$}}
// RUN: echo "module {}" | not ktir-translate --verify-ktir 2>&1 | FileCheck %s --check-prefix=EMPTY
// EMPTY: there is no function with a body

#id = affine_map<(i) -> (i)>
#map = {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
!h = tensor<64xf16>
!f = tensor<64xf32>
!tile = !ktdp.access_tile<64xindex>

func.func @one_function_between_casts_is_legal(%x: !h, %wide: !f) {
  %0 = linalg.generic #map ins(%x : !h) outs(%wide : !f) {
  ^bb0(%a: f16, %b: f32):
    %r = arith.extf %a : f16 to f32
    linalg.yield %r : f32
  } -> !f
  %1 = linalg.generic #map ins(%0 : !f) outs(%wide : !f) {
  ^bb0(%a: f32, %b: f32):
    %r = spyreop.exp %a : f32
    linalg.yield %r : f32
  } -> !f
  %2 = linalg.generic #map ins(%1 : !f) outs(%x : !h) {
  ^bb0(%a: f32, %b: f16):
    %r = arith.truncf %a : f32 to f16
    linalg.yield %r : f16
  } -> !h
  return
}

func.func @casts(%x: !h, %wide: !f) {
  // CHECK: error: 'arith.extf' op must be in a linalg.generic of its own [cast]
  %0 = arith.extf %x : !h to !f
  %1 = linalg.generic #map ins(%x : !h) outs(%wide : !f) {
  ^bb0(%a: f16, %b: f32):
    // CHECK: error: 'arith.extf' op must have its result stored, not computed on
    %r = arith.extf %a : f16 to f32
    linalg.yield %r : f32
  } -> !f
  %2 = linalg.add ins(%1, %1 : !f, !f) outs(%wide : !f) -> !f
  %3 = linalg.generic #map ins(%2 : !f) outs(%x : !h) {
  ^bb0(%a: f32, %b: f16):
    // CHECK: error: 'arith.truncf' op must have its input loaded, not computed
    %r = arith.truncf %a : f32 to f16
    linalg.yield %r : f16
  } -> !h
  %4 = linalg.generic #map ins(%wide : !f) outs(%x : !h) {
  ^bb0(%a: f32, %b: f16):
    // CHECK: error: 'math.exp' op is refused in the body of a linalg op [op]
    %e = math.exp %a : f32
    // CHECK: error: 'arith.truncf' op must be all that its linalg.generic does
    %r = arith.truncf %e : f32 to f16
    linalg.yield %r : f16
  } -> !h
  return
}

func.func @ops(%x: !h, %m: tensor<8x8xf16>, %shape: tensor<2xindex>, %s: f16, %n: index) {
  // CHECK: error: 'linalg.fill' op is refused; start from a splat
  %0 = linalg.fill ins(%s : f16) outs(%x : !h) -> !h
  // CHECK: error: 'tensor.reshape' op has no lowering
  %1 = tensor.reshape %x(%shape) : (!h, tensor<2xindex>) -> tensor<8x8xf16>
  // CHECK: error: 'linalg.matmul' op is a matrix product [matmul]
  %2 = linalg.matmul ins(%m, %m : tensor<8x8xf16>, tensor<8x8xf16>) outs(%m : tensor<8x8xf16>) -> tensor<8x8xf16>
  // CHECK: error: 'scf.for' op carries values {{.*}} [carried loop]
  %3 = scf.for %i = %n to %n step %n iter_args(%y = %x) -> !h {
    scf.yield %y : !h
  }
  return
}

func.func @bare_copy(%from: !tile, %to: !tile) {
  %0 = ktdp.load %from : !tile -> !h
  // CHECK: error: 'ktdp.store' op stores a load; spell a copy as a linalg.generic
  ktdp.store %0, %to : !h, !tile
  return
}

func.func @value_outlives_its_group(%from: !tile, %to: !tile, %blank: !h) {
  // CHECK: error: 'ktdp.load' op lies between a load and its store
  %0 = ktdp.load %from : !tile -> !h
  %1 = linalg.add ins(%0, %0 : !h, !h) outs(%blank : !h) -> !h
  ktdp.store %1, %to : !h, !tile
  %2 = linalg.mul ins(%0, %0 : !h, !h) outs(%blank : !h) -> !h
  ktdp.store %2, %from : !h, !tile
  return
}
