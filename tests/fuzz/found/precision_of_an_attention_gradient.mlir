// fuzz: {"seed": 1001087, "options": {"devices": 1, "cost_model": "time", "mode": "semi-auto", "precision": "bf16-mixed"}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x1: tensor<1x1xi1>,
      %x2: tensor<3x5xbf16>,
      %x3: tensor<1x5xbf16> {nn.role = "parameter"},
      %attention_forward_0_value1: tensor<1xf32> {nn.role = "parameter"},
      %attention_forward_0_value: tensor<1x5xbf16> {nn.role = "parameter"},
      %cast_0_value: tensor<1x5xbf16> {nn.role = "parameter"}
  ) -> (tensor<1x3xbf16>) {
    %0 = nn.iota dim 0 : () -> tensor<1x3xbf16>
    %attention_bias_gradient_0 = nn.attention_bias_gradient %x3, %attention_forward_0_value, %attention_forward_0_value1, %cast_0_value, %x2, %x2, %0, %x1 scale 0.4 causal true window [0, 3] offset 2 soft_cap 2.0 roles "bias mask" : (tensor<1x5xbf16>, tensor<1x5xbf16>, tensor<1xf32>, tensor<1x5xbf16>, tensor<3x5xbf16>, tensor<3x5xbf16>, tensor<1x3xbf16>, tensor<1x1xi1>) -> tensor<1x3xbf16>
    func.return %attention_bias_gradient_0 : tensor<1x3xbf16>
  }
}
