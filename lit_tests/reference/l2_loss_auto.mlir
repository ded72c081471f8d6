// RUN: parcomp-opt %s --auto-parallel | filecheck %s

// A loss over a split batch ends in an all-reduce.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<32x8x8xf32> {nn.role = "batch"}
) -> (tensor<f32>) {
  %l2_loss_0 = nn.l2_loss %x : (tensor<32x8x8xf32>) -> tensor<f32>
  func.return %l2_loss_0 : tensor<f32>
}

// CHECK: cost = "799748"
// CHECK: dist.all_reduce {{.*}} over [8:1]
