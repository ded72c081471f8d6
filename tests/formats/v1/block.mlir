builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %tokens: tensor<8x6xi32> {nn.role = "batch"},
      %labels: tensor<8x6xi32> {nn.role = "batch"},
      %tokens.weight: tensor<12x16xf32> {nn.role = "parameter", nn.init = "normal(0.0, 1.0)"},
      %norm.gamma: tensor<16xf32> {nn.role = "parameter", nn.init = "ones"},
      %norm.beta: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros"},
      %query.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %query.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros"},
      %key.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %key.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros"},
      %value.weight: tensor<16x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %value.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros"},
      %bias: tensor<1x4x6x6xf32> {nn.role = "parameter", nn.init = "normal(0.0, 1.0)"},
      %up.weight: tensor<32x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %up.bias: tensor<32xf32> {nn.role = "parameter", nn.init = "zeros"},
      %down.weight: tensor<16x32xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %down.bias: tensor<16xf32> {nn.role = "parameter", nn.init = "zeros"},
      %drop.key: tensor<i32> {nn.role = "buffer", nn.init = "uniform(0, 1073741824)"},
      %head.weight: tensor<12x16xf32> {nn.role = "parameter", nn.init = "xavier(1.0)"},
      %head.bias: tensor<12xf32> {nn.role = "parameter", nn.init = "zeros"}
  ) -> (tensor<f32>) {
    %tokens_1 = nn.gather %tokens.weight, %tokens dims [0] : (tensor<12x16xf32>, tensor<8x6xi32>) -> tensor<8x6x16xf32>
    %norm.layer_norm = nn.layer_norm %tokens_1 axes [2] : (tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %norm.mul = nn.mul %norm.layer_norm, %norm.gamma : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %norm.add = nn.add %norm.mul, %norm.beta : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %query.matmul = nn.matmul %norm.add, %query.weight transpose_b true : (tensor<8x6x16xf32>, tensor<16x16xf32>) -> tensor<8x6x16xf32>
    %query.add = nn.add %query.matmul, %query.bias : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %reshape_0 = nn.reshape %query.add : (tensor<8x6x16xf32>) -> tensor<8x6x4x4xf32>
    %transpose_0 = nn.transpose %reshape_0 perm [0, 2, 1, 3] : (tensor<8x6x4x4xf32>) -> tensor<8x4x6x4xf32>
    %key.matmul = nn.matmul %norm.add, %key.weight transpose_b true : (tensor<8x6x16xf32>, tensor<16x16xf32>) -> tensor<8x6x16xf32>
    %key.add = nn.add %key.matmul, %key.bias : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %reshape_1 = nn.reshape %key.add : (tensor<8x6x16xf32>) -> tensor<8x6x4x4xf32>
    %transpose_1 = nn.transpose %reshape_1 perm [0, 2, 1, 3] : (tensor<8x6x4x4xf32>) -> tensor<8x4x6x4xf32>
    %value.matmul = nn.matmul %norm.add, %value.weight transpose_b true : (tensor<8x6x16xf32>, tensor<16x16xf32>) -> tensor<8x6x16xf32>
    %value.add = nn.add %value.matmul, %value.bias : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %reshape_2 = nn.reshape %value.add : (tensor<8x6x16xf32>) -> tensor<8x6x4x4xf32>
    %transpose_2 = nn.transpose %reshape_2 perm [0, 2, 1, 3] : (tensor<8x6x4x4xf32>) -> tensor<8x4x6x4xf32>
    %attention_0 = nn.attention %transpose_0, %transpose_1, %transpose_2 scale 0.5 causal true : (tensor<8x4x6x4xf32>, tensor<8x4x6x4xf32>, tensor<8x4x6x4xf32>) -> tensor<8x4x6x4xf32>
    %attention_1 = nn.attention %transpose_0, %transpose_1, %transpose_2, %bias scale 0.5 : (tensor<8x4x6x4xf32>, tensor<8x4x6x4xf32>, tensor<8x4x6x4xf32>, tensor<1x4x6x6xf32>) -> tensor<8x4x6x4xf32>
    %add_4 = nn.add %attention_0, %attention_1 : (tensor<8x4x6x4xf32>, tensor<8x4x6x4xf32>) -> tensor<8x4x6x4xf32>
    %transpose_3 = nn.transpose %add_4 perm [0, 2, 1, 3] : (tensor<8x4x6x4xf32>) -> tensor<8x6x4x4xf32>
    %reshape_3 = nn.reshape %transpose_3 : (tensor<8x6x4x4xf32>) -> tensor<8x6x16xf32>
    %add_5 = nn.add %tokens_1, %reshape_3 : (tensor<8x6x16xf32>, tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %rms_norm_0 = nn.rms_norm %add_5 axes [2] : (tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %up.matmul = nn.matmul %rms_norm_0, %up.weight transpose_b true : (tensor<8x6x16xf32>, tensor<32x16xf32>) -> tensor<8x6x32xf32>
    %up.add = nn.add %up.matmul, %up.bias : (tensor<8x6x32xf32>, tensor<32xf32>) -> tensor<8x6x32xf32>
    %gelu_0 = nn.gelu %up.add : (tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %gelu_1 = nn.gelu %up.add approximate true : (tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %sigmoid_0 = nn.sigmoid %up.add : (tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %mul_1 = nn.mul %gelu_1, %sigmoid_0 : (tensor<8x6x32xf32>, tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %add_7 = nn.add %gelu_0, %mul_1 : (tensor<8x6x32xf32>, tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %relu_0 = nn.relu %add_7 : (tensor<8x6x32xf32>) -> tensor<8x6x32xf32>
    %down.matmul = nn.matmul %relu_0, %down.weight transpose_b true : (tensor<8x6x32xf32>, tensor<16x32xf32>) -> tensor<8x6x16xf32>
    %down.add = nn.add %down.matmul, %down.bias : (tensor<8x6x16xf32>, tensor<16xf32>) -> tensor<8x6x16xf32>
    %drop = nn.dropout %down.add, %drop.key rate 0.25 salt 33 : (tensor<8x6x16xf32>, tensor<i32>) -> tensor<8x6x16xf32>
    %add_9 = nn.add %add_5, %drop : (tensor<8x6x16xf32>, tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %tanh_0 = nn.tanh %add_9 : (tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %softmax_0 = nn.softmax %tanh_0 dim 2 : (tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %mul_2 = nn.mul %add_9, %softmax_0 : (tensor<8x6x16xf32>, tensor<8x6x16xf32>) -> tensor<8x6x16xf32>
    %head.matmul = nn.matmul %mul_2, %head.weight transpose_b true : (tensor<8x6x16xf32>, tensor<12x16xf32>) -> tensor<8x6x12xf32>
    %head.add = nn.add %head.matmul, %head.bias : (tensor<8x6x12xf32>, tensor<12xf32>) -> tensor<8x6x12xf32>
    %reshape_4 = nn.reshape %head.add : (tensor<8x6x12xf32>) -> tensor<48x12xf32>
    %reshape_5 = nn.reshape %labels : (tensor<8x6xi32>) -> tensor<48xi32>
    %0 = nn.constant value 1.0 : () -> tensor<f32>
    %1 = nn.constant value 0.0 : () -> tensor<f32>
    %one_hot_0 = nn.one_hot %reshape_5, %0, %1 depth 12 : (tensor<48xi32>, tensor<f32>, tensor<f32>) -> tensor<48x12xf32>
    %softmax_cross_entropy_0 = nn.softmax_cross_entropy %reshape_4, %one_hot_0 : (tensor<48x12xf32>, tensor<48x12xf32>) -> tensor<48xf32>
    %reduce_mean_0 = nn.reduce_mean %softmax_cross_entropy_0 axes [0] : (tensor<48xf32>) -> tensor<f32>
    func.return %reduce_mean_0 : tensor<f32>
  }
}
