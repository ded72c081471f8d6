// RUN: parcomp-opt %s -p 'specialize-rank{rank=3}' | filecheck %s
// RUN: not parcomp-opt %s --rank 4 2>&1 | filecheck %s --check-prefix BEYOND

// CHECK: dist.rank = 3
builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(%x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}) {
    // CHECK: nn.constant value 6 : () -> tensor<i32>
    %0 = dist.offset over [4:1] step 2 : () -> tensor<i32>
    // CHECK-NEXT: nn.slice %x start [0, 4] stop [2, 8]
    %1 = dist.slice %x over [2:1] dim 1 : (tensor<2x8xf32>) -> tensor<2x4xf32>
    // CHECK-NEXT: dist.all_gather %x over [2:2] dim 0 group [1, 3]
    %2 = dist.all_gather %x over [2:2] dim 0 : (tensor<2x8xf32>) -> tensor<4x8xf32>
    func.return
  }
}
// BEYOND: error: there is no rank 4 on 4 devices; use 0 to 3
