// fuzz: {"seed": 20, "options": {"devices": 6, "cost_model": "classic", "random_plan": 650}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(
      %x0: tensor<2xf32> {dist.pin = #dist.layout<[[3:2]]>}
  ) -> (tensor<2xf32>) {
    %rms_norm_0 = nn.rms_norm %x0 axes [0] : (tensor<2xf32>) -> tensor<2xf32>
    func.return %rms_norm_0 : tensor<2xf32>
  }
}
