// RUN: parcomp-opt %s --split-input-file -p schedule,schedule,verify-lowered | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true, dist.lowering = {memory_limit = 1000}} {
  // The limit leaves no room to gather early.
  // CHECK-LABEL: @a_second_gather_follows_the_backward_work
  func.func @a_second_gather_follows_the_backward_work(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8], nn.name = "x"}, %w: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8], nn.name = "w"}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %0 = dist.all_gather %w over [4:1] dim 0 : (tensor<2x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %x, %0 : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %dy = nn.exp %y phase backward : (tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: %[[DY:.*]] = nn.exp
    // CHECK-NEXT: %[[W:.*]], %[[TIED:.*]] = dist.optimization_barrier %w, %[[DY]] phase backward
    // CHECK-NEXT: %[[AGAIN:.*]] = dist.all_gather %[[W]]
    // CHECK-NEXT: nn.matmul %[[TIED]], %[[AGAIN]]
    %1 = dist.all_gather %w over [4:1] dim 0 phase backward : (tensor<2x8xf32>) -> tensor<8x8xf32>
    %dx = nn.matmul %dy, %1 phase backward : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return %dx : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @one_barrier_guards_a_whole_replay
  func.func @one_barrier_guards_a_whole_replay(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %a = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %b = nn.exp %a : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %c = nn.neg %b phase backward : (tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: nn.neg
    // CHECK-NEXT: dist.optimization_barrier
    // CHECK-NEXT: nn.tanh
    // CHECK-NEXT: nn.exp
    // CHECK-NEXT: nn.mul
    %a2 = nn.tanh %x phase backward : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %b2 = nn.exp %a2 phase backward : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.mul %b2, %c phase backward : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @a_repeat_of_what_is_still_held_may_be_merged
  func.func @a_repeat_of_what_is_still_held_may_be_merged(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK-NOT: barrier
    %a = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %a2 = nn.tanh %x phase backward : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.mul %a, %a2 phase backward : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: func.return
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @a_gather_stays_in_its_loop
  func.func @a_gather_stays_in_its_loop(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}, %w: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %y = control.scan %x, %w trips 3 carries 1 : (tensor<8x8xf32>, tensor<2x8xf32>) -> tensor<8x8xf32> {
    ^bb0(%h: tensor<8x8xf32>, %shard: tensor<2x8xf32>):
      // CHECK: %[[SHARD:.*]], %[[H:.*]] = dist.optimization_barrier
      // CHECK-NEXT: %[[W:.*]] = dist.all_gather %[[SHARD]]
      // CHECK-NEXT: nn.matmul %[[H]], %[[W]]
      %0 = dist.all_gather %shard over [4:1] dim 0 : (tensor<2x8xf32>) -> tensor<8x8xf32>
      %next = nn.matmul %h, %0 : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      control.yield %next : tensor<8x8xf32>
    }
    func.return %y : tensor<8x8xf32>
  }
}
