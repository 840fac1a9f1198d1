"""The architectures by family: a model type of transformers, or a class of another library."""

FAMILIES = {
    "causal": "llama granite mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj "
    "gpt_bigcode opt bloom falcon mpt olmo2 starcoder2 cohere stablelm glm4 codegen xglm smollm3 "
    "bitnet gpt_neo granite_swa gemma gemma3n_text gemma4_text olmo olmo3 cohere2 exaone4 "
    "nemotron persimmon apertus arcee helium diffllama ernie4_5 seed_oss ministral3 biogpt ctrl "
    "openai-gpt minicpm3 doge modernbert-decoder",
    "moe": "mixtral granitemoe gpt_oss qwen2_moe qwen3_moe olmoe deepseek_v3 llama4_text phimoe "
    "switch_transformers granitemoeshared granitemoe_swa deepseek_v2 glm4_moe ernie4_5_moe "
    "hunyuan_v1_moe minimax_m2 jetmoe afmoe nllb-moe",
    "ssm": "mamba mamba2 granitemoehybrid bamba jamba falcon_h1 lfm2 qwen3_next rwkv "
    "recurrent_gemma falcon_mamba zamba2 nemotron_h qwen3_5_text minimax olmo_hybrid",
    "encoder": "bert roberta xlm-roberta distilbert albert electra deberta deberta-v2 mpnet "
    "modernbert longformer big_bird convbert roformer esm layoutlm mobilebert fnet nystromformer "
    "ibert camembert ernie eurobert nomic_bert jina_embeddings_v3 gte megatron-bert rembert "
    "squeezebert xlm xlnet flaubert funnel luke canine markuplm lilt tapas splinter data2vec-text",
    "seq2seq": "t5 mt5 bart marian pegasus m2m_100 longt5 led umt5 mbart blenderbot pegasus_x "
    "bigbird_pegasus prophetnet t5gemma plbart",
    "vision": "vit deit beit dinov2 swin swinv2 convnext resnet mobilenet_v2 segformer yolos "
    "efficientnet detr convnextv2 dinov3_vit regnet bit mobilenet_v1 mobilevit mobilevitv2 "
    "poolformer pvt pvt_v2 cvt focalnet levit swiftformer dpt glpn swin2sr ijepa vitdet "
    "conditional_detr deformable_detr table-transformer rt_detr videomae timesformer vivit",
    "speech": "whisper wav2vec2 hubert wavlm wav2vec2-conformer speech_to_text moonshine "
    "audio-spectrogram-transformer granite_speech granite_speech_plus granite_speech5_ctc "
    "wav2vec2-bert data2vec-audio sew sew-d unispeech parakeet_ctc qwen2_audio voxtral",
    "multimodal": "clip siglip blip llava paligemma qwen2_vl idefics3 granite4_vision "
    "granite_docling llava_next llava_onevision gemma3 smolvlm qwen2_5_vl qwen3_vl internvl "
    "aya_vision chinese_clip altclip owlvit clipseg git layoutlmv3",
    "series": "patchtst patchtsmixer time_series_transformer autoformer timesfm "
    "tsfm_public.TinyTimeMixerForPrediction tsfm_public.TSPulseForReconstruction "
    "tsfm_public.FlowStateForPrediction",
    "diffusion": "diffusers.UNet2DModel diffusers.UNet2DConditionModel diffusers.AutoencoderKL "
    "diffusers.VQModel diffusers.DiTTransformer2DModel "
    "diffusers.PixArtTransformer2DModel diffusers.SD3Transformer2DModel "
    "diffusers.FluxTransformer2DModel",
}
FAMILY = {name: family for family, names in FAMILIES.items() for name in names.split()}
