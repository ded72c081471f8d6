// RUN: parcomp-opt %s --auto-parallel --mode semi-auto | filecheck %s

// A whole relu after a split add needs an all-gather.
// After a case of MindSpore's auto-parallel tests (Apache-2.0).
func.func @main(
    %x: tensor<128x32xf32>,
    %y: tensor<128x32xf32>
) -> (tensor<128x32xf32>) {
  %add_0 = nn.add %x, %y strategy [[8, 1], [8, 1]] : (tensor<128x32xf32>, tensor<128x32xf32>) -> tensor<128x32xf32>
  %relu_0 = nn.relu %add_0 strategy [[1, 1]] : (tensor<128x32xf32>) -> tensor<128x32xf32>
  func.return %relu_0 : tensor<128x32xf32>
}

// CHECK: cost = "4069376"
// CHECK: %add_0 = nn.add {{.*}} : (tensor<16x32xf32>, tensor<16x32xf32>)
// CHECK: dist.all_gather
// CHECK: %relu_0 = nn.relu {{.*}} : (tensor<128x32xf32>)
