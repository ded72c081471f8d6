// fuzz: {"seed": 11100, "options": {"devices": 3, "cost_model": "classic", "random_plan": 0}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x0: tensor<6x0x4xf32>,
      %x1: tensor<2x0x3xf32> {nn.role = "parameter"},
      %x2: tensor<2x0x3xf32>,
      %x4: tensor<1xf32> {nn.role = "parameter"},
      %conv_1_value: tensor<6x8x3xf32> {nn.role = "parameter"}
  ) -> (
      tensor<2x0x3xf32>,
      tensor<6x2x2xf32>,
      tensor<6x8x3xf32>
  ) {
    %conv_0 = nn.conv %x0, %x1 groups 2 : (tensor<6x0x4xf32>, tensor<2x0x3xf32>) -> tensor<6x2x2xf32>
    %sub_0 = nn.sub %x1, %x2 : (tensor<2x0x3xf32>, tensor<2x0x3xf32>) -> tensor<2x0x3xf32>
    %rem_0 = nn.rem %x4, %conv_0 : (tensor<1xf32>, tensor<6x2x2xf32>) -> tensor<6x2x2xf32>
    func.return %sub_0, %rem_0, %conv_1_value : tensor<2x0x3xf32>, tensor<6x2x2xf32>, tensor<6x8x3xf32>
  }
}
