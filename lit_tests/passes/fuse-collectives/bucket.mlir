// RUN: parcomp-opt %s -p 'fuse-collectives{fusion_bytes=1KiB}' | filecheck %s
// RUN: parcomp-opt %s -p 'fuse-collectives{fusion_bytes=32}' | filecheck %s --check-prefix APART

builtin.module attributes {dist.devices = 4, dist.local = true} {
  func.func @main(
      %x: tensor<2x8xf32> {dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]},
      %u: tensor<8xf32> {nn.role = "parameter", dist.layout = #dist.layout<[[]]>, dist.whole = [8]},
      %v: tensor<8xf32> {nn.role = "parameter", dist.layout = #dist.layout<[[]]>, dist.whole = [8]}
  ) -> (
      tensor<8xf32> {nn.gradient = 1, dist.layout = #dist.layout<[[]]>, dist.whole = [8]},
      tensor<8xf32> {nn.gradient = 2, dist.layout = #dist.layout<[[]]>, dist.whole = [8]}
  ) {
    %du = nn.reduce_sum %x axes [0] phase backward pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    %0 = dist.all_reduce %du over [4:1] phase backward : (tensor<8xf32>) -> tensor<8xf32>
    %dv = nn.reduce_sum %x axes [0] phase backward pending [4:1] : (tensor<2x8xf32>) -> tensor<8xf32>
    %1 = dist.all_reduce %dv over [4:1] phase backward : (tensor<8xf32>) -> tensor<8xf32>
    func.return %0, %1 : tensor<8xf32>, tensor<8xf32>
  }
}
// CHECK: %du =
// CHECK-NEXT: %dv =
// CHECK-NEXT: nn.concat %du, %dv dim 0
// CHECK-NEXT: dist.all_reduce {{.*}} -> tensor<16xf32>
// CHECK-NEXT: nn.slice {{.*}} start [0] stop [8]
// CHECK-NEXT: nn.slice {{.*}} start [8] stop [16]
// CHECK-NEXT: func.return
// APART: dist.all_reduce %du
// APART: dist.all_reduce %dv
