func.func @main(%x: tensor<8x1024xf32>,
                %w1: tensor<1024x8192xf32> {nn.role = "parameter"},
                %w2: tensor<8192x1024xf32> {nn.role = "parameter"}) -> tensor<8x1024xf32> {
  %up = nn.matmul %x, %w1 : (tensor<8x1024xf32>, tensor<1024x8192xf32>) -> tensor<8x8192xf32>
  %act = nn.relu %up : (tensor<8x8192xf32>) -> tensor<8x8192xf32>
  %down = nn.matmul %act, %w2 : (tensor<8x8192xf32>, tensor<8192x1024xf32>) -> tensor<8x1024xf32>
  func.return %down : tensor<8x1024xf32>
}
