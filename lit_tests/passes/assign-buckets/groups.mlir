// RUN: parcomp-opt %s -p 'assign-buckets{fusion_bytes=2KiB}' | filecheck %s
// RUN: parcomp-opt %s -p 'assign-buckets{fusion_algorithm=1 fusion_times=2 fusion_tail_percent=0.2}' | filecheck %s --check-prefix SHARE

// Group 1 is ready last. A parameter without copies needs no reduction, and gets no group.
// CHECK: %w1: tensor<16x16xf32> {nn.role = "parameter", dist.bucket = 1}
// CHECK: %w2: tensor<16x16xf32> {nn.role = "parameter", dist.bucket = 1}
// CHECK: %w3: tensor<16x16xf32> {nn.role = "parameter", dist.bucket = 2}
// CHECK: %split: tensor<16x16xf32> {nn.role = "parameter"}
// Their gradients are ready after 3904, 2816 and 1728 bytes of work; the last fifth starts at 3123.
// SHARE: %w1: tensor<16x16xf32> {nn.role = "parameter", dist.bucket = 1}
// SHARE: %w2: tensor<16x16xf32> {nn.role = "parameter", dist.bucket = 2}
func.func @main(%x: tensor<8x16xf32> {nn.role = "batch"}, %w1: tensor<16x16xf32> {nn.role = "parameter"}, %w2: tensor<16x16xf32> {nn.role = "parameter"}, %w3: tensor<16x16xf32> {nn.role = "parameter"}, %split: tensor<16x16xf32> {nn.role = "parameter"}) -> tensor<8x16xf32> {
  %a = nn.matmul %x, %w1 strategy [[8, 1], [1, 1]] : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %b = nn.matmul %a, %w2 strategy [[8, 1], [1, 1]] : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %c = nn.matmul %b, %w3 strategy [[8, 1], [1, 1]] : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  %d = nn.matmul %c, %split strategy [[1, 1], [1, 8]] : (tensor<8x16xf32>, tensor<16x16xf32>) -> tensor<8x16xf32>
  func.return %d : tensor<8x16xf32>
}
