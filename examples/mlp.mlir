// A two-layer perceptron that returns its mean squared error.
func.func @main(
    %x: tensor<48x768xf32> {nn.role = "batch"},
    %y: tensor<48x24xf32> {nn.role = "batch"},
    %w1: tensor<768x3072xf32> {nn.role = "parameter"},
    %b1: tensor<3072xf32> {nn.role = "parameter"},
    %w2: tensor<3072x24xf32> {nn.role = "parameter"}
) -> tensor<f32> {
  %fc1 = nn.matmul %x, %w1 : (tensor<48x768xf32>, tensor<768x3072xf32>) -> tensor<48x3072xf32>
  %biased = nn.add %fc1, %b1 : (tensor<48x3072xf32>, tensor<3072xf32>) -> tensor<48x3072xf32>
  %act = nn.relu %biased : (tensor<48x3072xf32>) -> tensor<48x3072xf32>
  %fc2 = nn.matmul %act, %w2 : (tensor<48x3072xf32>, tensor<3072x24xf32>) -> tensor<48x24xf32>
  %error = nn.sub %fc2, %y : (tensor<48x24xf32>, tensor<48x24xf32>) -> tensor<48x24xf32>
  %square = nn.mul %error, %error : (tensor<48x24xf32>, tensor<48x24xf32>) -> tensor<48x24xf32>
  %loss = nn.reduce_mean %square axes [0, 1] : (tensor<48x24xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
