// RUN: parcomp-opt %s --split-input-file --verify-diagnostics -p insert-collectives | filecheck %s

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @each_kind
  func.func @each_kind(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}, %y: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}, %z: tensor<8x8xf32> {dist.layout = #dist.layout<[[], []]>, dist.whole = [8, 8]}) {
    // CHECK: dist.all_gather %x over [4:1] dim 0
    %0 = dist.reshard %x whole [8, 8] source #dist.layout<[[4:1], []]> target #dist.layout<[[], []]> : (tensor<2x8xf32>) -> tensor<8x8xf32>
    // CHECK-NEXT: dist.all_to_all %y over [4:1] gather 0 split 1
    %1 = dist.reshard %y whole [8, 8] source #dist.layout<[[4:1], []]> target #dist.layout<[[], [4:1]]> : (tensor<2x8xf32>) -> tensor<8x2xf32>
    // CHECK-NEXT: dist.slice %z over [4:1] dim 1
    %2 = dist.reshard %z whole [8, 8] source #dist.layout<[[], []]> target #dist.layout<[[], [4:1]]> : (tensor<8x8xf32>) -> tensor<8x2xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @partial_that_is_wanted_split
  func.func @partial_that_is_wanted_split(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    %sum = nn.reduce_sum %x axes [0] pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    // CHECK: dist.reduce_scatter %sum over [4:1] dim 0 : (tensor<8xf32>) -> tensor<2xf32>
    // CHECK-NEXT: func.return
    %0 = dist.reshard %sum whole [8] source #dist.layout<[[]] partial sum [4:1]> target #dist.layout<[[4:1]]> : (tensor<8xf32>) -> tensor<2xf32>
    func.return
  }
}

// -----

builtin.module attributes {dist.devices = 4, dist.local = true} {
  // CHECK-LABEL: @one_reduction_serves_all_uses
  func.func @one_reduction_serves_all_uses(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    %sum = nn.reduce_sum %x axes [0] pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    // CHECK: %0 = dist.all_reduce %sum over [4:1]
    // CHECK-NEXT: dist.slice %0 over [4:1] dim 0
    // CHECK-NEXT: func.return
    %0 = dist.reshard %sum whole [8] source #dist.layout<[[]] partial sum [4:1]> target #dist.layout<[[]]> : (tensor<8xf32>) -> tensor<8xf32>
    %1 = dist.reshard %sum whole [8] source #dist.layout<[[]] partial sum [4:1]> target #dist.layout<[[4:1]]> : (tensor<8xf32>) -> tensor<2xf32>
    func.return
  }
}

// -----

// CHECK: error: this is a single-device program; run shard first
func.func @main() {
  func.return
}
