// RUN: parcomp-opt %s --split-input-file -p schedule,verify-lowered | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @the_wait_and_the_unpacking_go_to_the_first_real_use
  func.func @the_wait_and_the_unpacking_go_to_the_first_real_use(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %wide = nn.concat %x, %x, %x, %x, %x, %x, %x, %x dim 0 : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
    %g = nn.matmul %x, %x pending [2:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %sum = dist.all_reduce %g over [2:1] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %turned = nn.transpose %sum perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %h = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %turned, %h : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: %[[STARTED:.*]] = dist.all_reduce %{{.*}} over [2:1] async true
    // CHECK-NEXT: nn.tanh
    // CHECK-NEXT: %[[SUM:.*]] = dist.wait %[[STARTED]]
    // CHECK-NEXT: nn.transpose %[[SUM]]
    // CHECK-NEXT: nn.matmul
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @nothing_to_overlap
  func.func @nothing_to_overlap(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %wide = nn.concat %x, %x, %x, %x, %x, %x, %x, %x dim 0 : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
    %g = nn.matmul %x, %x pending [2:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %sum = dist.all_reduce %g over [2:1] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %turned = nn.transpose %sum perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %h = nn.transpose %x perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %turned, %h : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: dist.all_reduce %{{.*}} over [2:1] :
    // CHECK-NEXT: nn.transpose
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @no_room_under_the_peak
  func.func @no_room_under_the_peak(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %g = nn.matmul %x, %x pending [2:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %sum = dist.all_reduce %g over [2:1] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %turned = nn.transpose %sum perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %wide = nn.concat %x, %x, %x, %x, %x, %x, %x, %x dim 0 : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
    %h = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %turned, %h : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: dist.all_reduce %{{.*}} over [2:1] :
    // CHECK-NEXT: nn.transpose
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true, dist.lowering = {memory_limit = 800}} {
  // CHECK-LABEL: @no_room_under_the_limit
  func.func @no_room_under_the_limit(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %wide = nn.concat %x, %x, %x, %x, %x, %x, %x, %x dim 0 : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
    %g = nn.matmul %x, %x pending [2:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %sum = dist.all_reduce %g over [2:1] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %turned = nn.transpose %sum perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %h = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %turned, %h : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: dist.all_reduce %{{.*}} over [2:1] :
    // CHECK-NEXT: nn.transpose
    func.return %y : tensor<8x8xf32>
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @another_group_ends_the_overlap
  func.func @another_group_ends_the_overlap(%x: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) -> (tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    %wide = nn.concat %x, %x, %x, %x, %x, %x, %x, %x dim 0 : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
    %g = nn.matmul %x, %x pending [2:1] : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %sum = dist.all_reduce %g over [2:1] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %turned = nn.transpose %sum perm [1, 0] : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %t = nn.tanh %x : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %p = dist.permute %t over [2:2] to [2:2] shift 1 : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %h = nn.exp %p : (tensor<8x8xf32>) -> tensor<8x8xf32>
    %y = nn.matmul %turned, %h : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    // CHECK: async true
    // CHECK-NEXT: nn.tanh
    // CHECK-NEXT: dist.wait
    // CHECK-NEXT: nn.transpose
    // CHECK-NEXT: dist.permute
    func.return %y : tensor<8x8xf32>
  }
}
