// RUN: parcomp-opt %s --split-input-file -p 'search-strategies{devices=4}' | filecheck %s

// CHECK-LABEL: @large_batch_splits_the_batch
func.func @large_batch_splits_the_batch(%x: tensor<4096x16xf32> {nn.role = "batch"}, %w: tensor<16x16xf32> {nn.role = "parameter"}) -> tensor<4096x16xf32> {
  // CHECK{LITERAL}: nn.matmul %x, %w placement [[4:1], [], []]
  %fc = nn.matmul %x, %w : (tensor<4096x16xf32>, tensor<16x16xf32>) -> tensor<4096x16xf32>
  func.return %fc : tensor<4096x16xf32>
}

// -----

// CHECK: optimal = true
// CHECK-LABEL: @large_weight_splits_the_weight
// CHECK{LITERAL}: %w: tensor<16x65536xf32> {nn.role = "parameter", dist.layout = #dist.layout<[[], [4:1]]>}
func.func @large_weight_splits_the_weight(%x: tensor<8x16xf32> {nn.role = "batch"}, %w: tensor<16x65536xf32> {nn.role = "parameter"}) -> tensor<8x65536xf32> {
  // CHECK{LITERAL}: nn.matmul %x, %w placement [[], [], [4:1]]
  %fc = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x65536xf32>) -> tensor<8x65536xf32>
  func.return %fc : tensor<8x65536xf32>
}

// -----

// CHECK-LABEL: @neighbours_suit_a_pin
func.func @neighbours_suit_a_pin(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  // CHECK{LITERAL}: nn.exp %x placement [[], [4:1]]
  %a = nn.exp %x : (tensor<64x64xf32>) -> tensor<64x64xf32>
  // CHECK{LITERAL}: nn.relu %a strategy [[1, 4]] placement [[], [4:1]]
  %b = nn.relu %a strategy [[1, 4]] : (tensor<64x64xf32>) -> tensor<64x64xf32>
  func.return %b : tensor<64x64xf32>
}
