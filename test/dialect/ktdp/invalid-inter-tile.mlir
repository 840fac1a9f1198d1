// What the verifiers refuse in exchanges between cores.
// RUN: ktir-opt %s --split-input-file --verify-diagnostics

func.func @groups_with_a_symbol(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects the future's groups to have one dim and no symbol}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(i)[n] : (i >= 0, n - i >= 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @no_partials(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects a future of at least one partial}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @scalar_partial(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects partials that are ranked tensors, but has f32}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(f32), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @no_region(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{unexpected number of regions}}
  %f = "ktdp.inter_tile_produce"() {producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>}
    : () -> !ktdp.tile_future<(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>>
  return
}

// -----

func.func @empty_region(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects 1 block, but has 0}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
    -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {}
  return
}

// -----

func.func @group_is_no_index(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects block arguments of types (index), but has (i32)}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: i32):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @another_terminator(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects its region to end in ktdp.yield_partial}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    llvm.unreachable
  }
  return
}

// -----

func.func @yields_another_type(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects yielded values of types (tensor<4xf32>), but has (tensor<2xf32>)}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %y : tensor<2xf32>
  }
  return
}

// -----

func.func @producers_without_group(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects producer_tiles_per_group to be over (core)[group]}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(i) : (i >= 0, 7 - i >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @groups_share_a_core(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{has core 0 in both group 0 and group 1}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(i) : (i >= 0, 7 - i >= 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @unused_future(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  // expected-error @+1 {{expects 1 use of its future, but has 0}}
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  return
}

// -----

func.func @future_from_outside(%f: !ktdp.tile_future<(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>>) {
  // expected-error @+1 {{expects a future that comes straight from a ktdp.inter_tile_produce}}
  %r = ktdp.inter_tile_consume(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 5 - c >= 0)>
    : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32>
  return
}

// -----

func.func @result_of_another_type(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects results of types (tensor<4xf32>), but has (tensor<2xf32>)}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>,
      identity(%x : tensor<4xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<2xf32> {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @identity_of_another_type(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects identities of types (tensor<4xf32>), but has (tensor<2xf32>)}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>,
      identity(%y : tensor<2xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @combiner_with_one_side(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects block arguments of types (tensor<4xf32>, tensor<4xf32>)}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>,
      identity(%x : tensor<4xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>):
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @combiner_that_stores(%x: tensor<4xf32>, %t: !ktdp.access_tile<4xindex>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects a pure combiner, but it has a ktdp.store}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>,
      identity(%x : tensor<4xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    ktdp.store %a, %t : tensor<4xf32>, <4xindex>
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @reduce_to_a_stranger(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{delivers to core 4, which is no producer of group 0}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 4 - c >= 0)>,
      identity(%x : tensor<4xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @reduce_to_some(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects one or all of the 4 producers of group 0 to consume, but 2 do}}
  %r = ktdp.inter_tile_reduce(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 1 - c >= 0)>,
      identity(%x : tensor<4xf32>) : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32> {
  ^bb0(%a: tensor<4xf32>, %b: tensor<4xf32>):
    ktdp.yield_reduced %a : tensor<4xf32>
  }
  return
}

// -----

func.func @consume_from_several(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects one source for core 4 of group 0, but has 4}}
  %r = ktdp.inter_tile_consume(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 5 - c >= 0)>
    : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32>
  return
}

// -----

func.func @dependency_without_consumer(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{expects producer_dependency_per_consumer to be over (producer)[consumer}}
  %r = ktdp.inter_tile_consume(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 5 - c >= 0)>,
    producer_dependency_per_consumer = affine_set<(i) : (i >= 0, 7 - i >= 0)>
    : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32>
  return
}

// -----

func.func @depend_on_a_stranger(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{depends on core 4, which is no producer of group 0}}
  %r = ktdp.inter_tile_consume(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 5 - c >= 0)>,
    producer_dependency_per_consumer = affine_set<(p)[c] : (p - c == 0)>
    : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32>
  return
}

// -----

func.func @ignore_a_producer(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
    ktdp.yield_partial %x : tensor<4xf32>
  }
  // expected-error @+1 {{has no consumer that depends on core 2 of group 0}}
  %r = ktdp.inter_tile_consume(%f) consumer_tiles_per_group = affine_set<(c)[g] : (c - 4 >= 0, 5 - c >= 0)>,
    producer_dependency_per_consumer = affine_set<(p)[c] : (p - c + 4 == 0)>
    : <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> -> tensor<4xf32>
  return
}

// -----

func.func @stray_yield(%x: tensor<4xf32>, %y: tensor<2xf32>) {
  %f = ktdp.inter_tile_produce producer_tiles_per_group = affine_set<(c)[g] : (c >= 0, 3 - c >= 0)>
      -> <(tensor<4xf32>), groups = affine_set<(g) : (g == 0)>> {
  ^bb0(%g: index):
  // expected-error @+1 {{expects to end the region of a ktdp.inter_tile_reduce}}
    ktdp.yield_reduced %x : tensor<4xf32>
  }
  return
}
