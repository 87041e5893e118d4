"""Records llama.cpp's logits for the seeded GGUF models of the tests.

    python tools/record_llama_cpp.py PREFIX

PREFIX holds llama.cpp's include/ and lib/, as conda-forge's package does. It also needs a C compiler. llama.cpp gets
the models in FP32, since with quantized weights it would round the activations to 8 bits.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy
from safetensors.numpy import save_file

TESTS = Path(__file__).parents[1] / "tests"
PROGRAM = r"""
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char** arguments) {
  const int tokens = count - 2;
  ggml_backend_load_all();
  struct llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  struct llama_context_params options = llama_context_default_params();
  options.n_ctx = 256, options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context* context = model ? llama_init_from_model(model, options) : NULL;
  struct llama_batch batch = llama_batch_init(tokens, 0, 1);
  for (batch.n_tokens = 0; batch.n_tokens < tokens; ++batch.n_tokens) {
    const int i = batch.n_tokens;
    batch.token[i] = atoi(arguments[i + 2]), batch.pos[i] = i, batch.logits[i] = 1;
    batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0;
  }
  if (!context || llama_decode(context, batch)) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  return fwrite(llama_get_logits(context), sizeof(float) * vocabulary, tokens, stdout) != tokens;
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path)
    prefix = parser.parse_args().prefix.resolve()
    sys.path.insert(0, str(TESTS))
    from support import gguf_models

    logits = {}
    with tempfile.TemporaryDirectory() as name:
        program, model = Path(name, "logits"), Path(name, "model.gguf")
        paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        command = ["cc", "-x", "c", "-", *paths, "-lllama", "-lggml", "-o", str(program)]
        subprocess.run(command, input=PROGRAM.encode(), check=True)
        for architecture in gguf_models.SETTINGS:
            in_fp32 = {
                tensor: (data if kind is None else gguf.quants.dequantize(data, kind), None)
                for tensor, (data, kind) in gguf_models.tensors(architecture).items()
            }
            gguf_models.save(model, architecture, in_fp32)
            printed = subprocess.check_output([program, model, *map(str, gguf_models.PROMPT)], cwd=prefix / "bin")
            logits[architecture] = numpy.frombuffer(printed, numpy.float32).reshape(len(gguf_models.PROMPT), -1)
    save_file(logits, TESTS / "data/k_quants/llama_cpp_logits.safetensors")


if __name__ == "__main__":
    main()
