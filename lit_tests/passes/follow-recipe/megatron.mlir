// RUN: parcomp-opt %s --cluster a100:1x4 -p 'follow-recipe{recipe=dp=2,tp=2}' | filecheck %s
// RUN: parcomp-opt %s --cluster a100:1x4 -p follow-recipe --verify-diagnostics | filecheck %s --check-prefix=MISSING

// MISSING: error: follow-recipe needs a recipe
func.func @main(
    %x: tensor<64x32xf32> {nn.role = "batch"},
    %w1: tensor<32x128xf32> {nn.role = "parameter"},
    %w2: tensor<128x32xf32> {nn.role = "parameter"}) -> tensor<64x32xf32> {
  // The outer axis splits the batch, and the inner one the hidden dim.
  // CHECK{LITERAL}: %up = nn.matmul %x, %w1 placement [[2:2], [], [2:1]]
  // CHECK{LITERAL}: %act = nn.relu %up placement [[2:2], [2:1]]
  %up = nn.matmul %x, %w1 : (tensor<64x32xf32>, tensor<32x128xf32>) -> tensor<64x128xf32>
  %act = nn.relu %up : (tensor<64x128xf32>) -> tensor<64x128xf32>
  %down = nn.matmul %act, %w2 : (tensor<64x128xf32>, tensor<128x32xf32>) -> tensor<64x32xf32>
  func.return %down : tensor<64x32xf32>
}
