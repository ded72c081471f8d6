// fuzz: {"seed": 40485, "options": {"devices": 2, "cost_model": "time", "random_plan": 390}}
builtin.module attributes {parcomp.version = 1} {
  func.func @main(%x0: tensor<4x4xf16>) -> (tensor<4x4xf16>) {
    %transpose_0 = nn.transpose %x0 perm [0, 1] : (tensor<4x4xf16>) -> tensor<4x4xf16>
    %reverse_0 = nn.reverse %transpose_0 dims [1, 0] : (tensor<4x4xf16>) -> tensor<4x4xf16>
    %rsqrt_0 = nn.rsqrt %reverse_0 : (tensor<4x4xf16>) -> tensor<4x4xf16>
    func.return %rsqrt_0 : tensor<4x4xf16>
  }
}
