// RUN: parcomp-opt %s --auto-parallel | filecheck %s
// RUN: parcomp-opt %s --auto-parallel | filecheck %s --check-prefix=SILENT

// A batch too small to split leaves the last dim to take the devices.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<4x4x32x64xf32>,
    %w: tensor<4xf32> {nn.role = "parameter"}
) -> (tensor<4x4x32x64xf32>) {
  %relu_0 = nn.relu %w : (tensor<4xf32>) -> tensor<4xf32>
  %prelu_0 = nn.prelu %x, %relu_0 : (tensor<4x4x32x64xf32>, tensor<4xf32>) -> tensor<4x4x32x64xf32>
  func.return %prelu_0 : tensor<4x4x32x64xf32>
}

// CHECK: cost = "16420.16"
// CHECK: %relu_0 = nn.relu {{.*}} : (tensor<4xf32>)
// CHECK: nn.select {{.*}} -> tensor<4x4x32x8xf32>

// SILENT-NOT: = dist.{{all_|reduce_|permute|exchange}}
// SILENT: func.return
