// RUN: parcomp-opt %s --auto-parallel --mode semi-auto | filecheck %s

// A loss that splits every dim recuts its batch and ends in one all-reduce.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<32x8x8xf32> {nn.role = "batch"}
) -> (tensor<f32>) {
  %l2_loss_0 = nn.l2_loss %x strategy [[2, 2, 2]] : (tensor<32x8x8xf32>) -> tensor<f32>
  func.return %l2_loss_0 : tensor<f32>
}

// CHECK: cost = "2398212"
// CHECK: dist.all_to_all
// CHECK: dist.all_reduce {{.*}} over [8:1]
