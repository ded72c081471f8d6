// RUN: parcomp-opt %s --auto-parallel --multi-subgraphs | filecheck %s
// RUN: parcomp-opt %s --auto-parallel --multi-subgraphs | filecheck %s --check-prefix=SILENT

// Two losses share one plan, and the batch split wins the tie.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<8x8x8x8xf32>,
    %wd: tensor<8x8x8x8xf32> {nn.role = "parameter"},
    %wt: tensor<8x8x8x8xf32> {nn.role = "parameter"}
) -> (tensor<8x8x8xf32>, tensor<8x8x8xf32>) {
  %mul_0 = nn.mul %x, %wd : (tensor<8x8x8x8xf32>, tensor<8x8x8x8xf32>) -> tensor<8x8x8x8xf32>
  %mul_1 = nn.mul %mul_0, %wt : (tensor<8x8x8x8xf32>, tensor<8x8x8x8xf32>) -> tensor<8x8x8x8xf32>
  %relu_0 = nn.relu %mul_1 : (tensor<8x8x8x8xf32>) -> tensor<8x8x8x8xf32>
  %reduce_sum_0 = nn.reduce_sum %relu_0 axes [3] : (tensor<8x8x8x8xf32>) -> tensor<8x8x8xf32>
  %reduce_mean_0 = nn.reduce_mean %relu_0 axes [3] : (tensor<8x8x8x8xf32>) -> tensor<8x8x8xf32>
  func.return %reduce_sum_0, %reduce_mean_0 : tensor<8x8x8xf32>, tensor<8x8x8xf32>
}

// CHECK: cost = "14336"
// CHECK: %mul_0 = nn.mul {{.*}} : (tensor<1x8x8x8xf32>, tensor<1x8x8x8xf32>)
// CHECK: %mul_1 = nn.mul {{.*}} : (tensor<1x8x8x8xf32>, tensor<1x8x8x8xf32>)
// CHECK: %relu_0 = nn.relu {{.*}} : (tensor<1x8x8x8xf32>)
// CHECK: %reduce_sum_0 = nn.reduce_sum {{.*}} : (tensor<1x8x8x8xf32>)

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
