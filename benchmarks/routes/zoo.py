"""Public architectures, each as a factory of a model and its inputs. Nothing is downloaded.

The routing heuristics are tuned on DEVELOPMENT and evaluated on HELD_OUT; see docs/routing.md.
"""

import contextlib
from functools import partial
from importlib.metadata import version

import torch

with contextlib.suppress(RuntimeError):  # so that torchvision's CUDA build imports on a CPU build
    if not torch.version.cuda and "+cpu" not in version("torchvision"):
        for operator in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor"
            )

SMALL_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 48,
    "vocab_size": 300,
}
SMALL_CONFIG |= {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
}
SMALL_CONFIG |= dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2)
SMALL_CONFIG |= dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4)
SMALL_CONFIG |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
SMALL_CONFIG |= {"pad_token_id": 0, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 48}


def materialize_with_zeros(model):
    """Move a meta model to the CPU and zero it, for a data-dependent forward pass."""
    model.to_empty(device="cpu")
    for x in (*model.parameters(), *model.buffers()):
        x.data.zero_()
    return model


def make_images(image_size, batch_size=2):
    return torch.zeros(batch_size, 3, image_size, image_size)


def from_timm(name):
    import timm

    with torch.device("meta"):
        model = timm.create_model(name).eval()
        return model, (make_images(model.pretrained_cfg["input_size"][1]),)


def from_torchvision(name):
    import torchvision

    is_detector = name in torchvision.models.list_models(torchvision.models.detection)
    has_backbone = is_detector or name in torchvision.models.list_models(
        torchvision.models.segmentation
    )
    kwargs = {"weights_backbone": None} if has_backbone else {}
    kwargs |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if not is_detector:
        with torch.device("cpu" if name.startswith("regnet") else "meta"):
            model = torchvision.models.get_model(name, **kwargs).to("meta")
        return model, (make_images(299 if name == "inception_v3" else 224).to("meta"),)
    return remove_box_operators(torchvision.models.get_model(name, **kwargs).to("meta")), ()


def remove_box_operators(model):
    """Replace a detector's `forward`, to omit the compiled operators between its layers."""

    def forward():
        features = model.backbone(make_images(320).to("meta"))
        features = list(features.values()) if isinstance(features, dict) else [features]
        if not hasattr(model, "rpn"):
            return model.head(features)
        outputs, pooled = [model.rpn.head(features)], sum(x.mean((2, 3), True) for x in features)
        for branch, roi_size in [("box", 7), ("mask", 14), ("keypoint", 14)]:
            if head := getattr(model.roi_heads, f"{branch}_head"):
                predictor = getattr(model.roi_heads, f"{branch}_predictor")
                outputs.append(predictor(head(pooled.expand(-1, -1, roi_size, roi_size))))
        return outputs

    model.forward = forward
    return model


def from_transformers(name, *input_types, **config_overrides):
    import transformers

    model_class = getattr(transformers, name)
    config = model_class.config_class(**config_overrides)
    is_meta = input_types in [("pixels",), ("pixels", "points")]  # these run on the meta device
    for sub_config in [config, *(getattr(config, key, None) for key in config.sub_configs)]:
        for key, value in SMALL_CONFIG.items() if sub_config is not None and not is_meta else ():
            if key not in config_overrides and isinstance(getattr(sub_config, key, None), int):
                with contextlib.suppress(AttributeError, NotImplementedError):
                    setattr(sub_config, key, value)
    with torch.device("meta"):
        model = model_class(config).eval()
    image_size = getattr(getattr(config, "vision_config", config), "image_size", 224)
    tokens = torch.arange(3, 11)[None]
    input_factories = {
        "text": lambda: {"input_ids": tokens},
        "decoder": lambda: {"decoder_input_ids": tokens},
        "pixels": lambda: {
            "pixel_values": make_images(image_size if isinstance(image_size, int) else 224, 1)
        },
        "audio": lambda: {"input_values": torch.zeros(1, 800)},
        "mel": lambda: {"input_features": torch.zeros(1, 80, 3000)},
        "points": lambda: {"input_points": torch.zeros(1, 1, 1, 2)},
    }
    inputs = {
        key: x
        for input_type in input_types or ["text"]
        for key, x in input_factories[input_type]().items()
    }
    if is_meta:
        return model, {key: x.to("meta") for key, x in inputs.items()}
    model = materialize_with_zeros(model)
    model.tie_weights()
    return model, inputs


def from_diffusers(name, shapes, **config):
    import diffusers

    with torch.device("meta"):
        model = getattr(diffusers, name)(**config).eval()
        integer_inputs = ("timestep", "class_labels")
        return model, {
            key: torch.ones(shape, dtype=torch.long if key in integer_inputs else None)
            for key, shape in shapes.items()
        }


def from_ultralytics(name):
    from ultralytics.nn import tasks

    task_names = {"seg": "Segmentation", "pose": "Pose", "obb": "OBB", "cls": "Classification"}
    model_class = getattr(tasks, f"{task_names.get(name.partition('-')[2], 'Detection')}Model")
    return model_class(f"{name}.yaml", verbose=False).train(), (make_images(64),)


def build_lora_model(name, **kwargs):
    import peft

    model, inputs = from_transformers(name)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", **kwargs)
    ), inputs


def make_factories(build, names, *args):
    """Return a model factory for each of the space-separated `names`."""
    return {name: partial(build, name, *args) for name in names.split()}


def make_factory(build, name, *args, **kwargs):
    """Return a dict with one model factory."""
    return {name: partial(build, name, *args, **kwargs)}


TIMESTEP_SHAPE = {"timestep": (1,)}
DEVELOPMENT = (
    make_factories(
        from_timm, "resnet18 efficientnet_b0 deit_tiny_distilled_patch16_224 convnext_atto"
    )
    | make_factories(
        from_timm, "swin_tiny_patch4_window7_224 beit_base_patch16_224 mixer_s16_224 levit_128s"
    )
    | make_factories(
        from_timm, "mobilenetv3_small_100 cait_xxs24_224 coatnet_nano_rw_224 nf_resnet26 vgg11"
    )
    | make_factories(
        from_timm, "pit_ti_224 xcit_nano_12_p16_224 crossvit_tiny_240 hrnet_w18_small dla34"
    )
    | make_factories(
        from_timm, "mobilevit_xxs samvit_base_patch16_224 swinv2_tiny_window8_256 ghostnet_100"
    )
    | make_factories(
        from_torchvision, "alexnet googlenet squeezenet1_1 densenet121 vit_b_32 swin_t"
    )
    | make_factories(
        from_torchvision, "deeplabv3_resnet50 lraspp_mobilenet_v3_large fasterrcnn_resnet50_fpn"
    )
    | make_factories(from_torchvision, "retinanet_resnet50_fpn ssd300_vgg16 maskrcnn_resnet50_fpn")
    | make_factories(
        from_transformers, "GPT2LMHeadModel LlamaForCausalLM Qwen3MoeForCausalLM MambaForCausalLM"
    )
    | make_factories(
        from_transformers, "BertForPreTraining DistilBertForSequenceClassification XLNetLMHeadModel"
    )
    | make_factories(from_transformers, "GptOssForCausalLM DebertaV2ForQuestionAnswering")
    | make_factories(from_transformers, "JetMoeForCausalLM")
    | make_factory(from_transformers, "RwkvForCausalLM", attention_hidden_size=64)
    | make_factory(
        from_transformers, "RecurrentGemmaForCausalLM", num_hidden_layers=3, lru_width=64
    )
    | make_factories(
        from_transformers,
        "T5ForConditionalGeneration BartForConditionalGeneration",
        "text",
        "decoder",
    )
    | make_factories(
        from_transformers, "SegformerForSemanticSegmentation YolosForObjectDetection", "pixels"
    )
    | make_factories(
        from_transformers, "DPTForDepthEstimation Dinov2ForImageClassification", "pixels"
    )
    | make_factory(from_transformers, "CLIPModel", "text", "pixels")
    | make_factory(from_transformers, "WhisperForConditionalGeneration", "mel", "decoder")
    | make_factory(from_transformers, "Wav2Vec2ForCTC", "audio")
    | make_factory(from_transformers, "SamModel", "pixels", "points")
    | {
        "Llama with LoRA": partial(
            build_lora_model, "LlamaForCausalLM", trainable_token_indices=[3, 4]
        )
    }
    | make_factory(from_diffusers, "UNet2DModel", {"sample": (1, 3, 32, 32), **TIMESTEP_SHAPE})
    | make_factory(from_diffusers, "AutoencoderKL", {"sample": (1, 3, 32, 32)})
    | make_factory(
        from_diffusers,
        "PixArtTransformer2DModel",
        {"hidden_states": (1, 4, 8, 8), "encoder_hidden_states": (1, 5, 96), **TIMESTEP_SHAPE},
        num_layers=2,
        sample_size=8,
        caption_channels=96,
    )
    | make_factory(
        from_diffusers,
        "DiTTransformer2DModel",
        {"hidden_states": (1, 4, 32, 32), "class_labels": (1,), **TIMESTEP_SHAPE},
        num_layers=2,
    )
    | make_factories(from_ultralytics, "yolo11n yolo26n yolov8n-seg")
)
HELD_OUT = (
    make_factories(
        from_timm, "resnetv2_50 mobilenetv4_conv_small eva02_tiny_patch14_224 maxvit_pico_rw_256"
    )
    | make_factories(
        from_timm, "poolformer_s12 efficientformer_l1 edgenext_xx_small tiny_vit_5m_224 repvgg_a0"
    )
    | make_factories(
        from_timm, "gmlp_ti16_224 twins_svt_small pvt_v2_b0 focalnet_tiny_srf davit_tiny rexnet_100"
    )
    | make_factories(
        from_timm, "fastvit_t8 hiera_tiny_224 mambaout_femto inception_next_atto halonet26t"
    )
    | make_factories(
        from_torchvision, "inception_v3 mnasnet0_5 shufflenet_v2_x0_5 convnext_tiny swin_v2_t"
    )
    | make_factories(from_torchvision, "fcn_resnet50 fcos_resnet50_fpn keypointrcnn_resnet50_fpn")
    | make_factories(from_torchvision, "ssdlite320_mobilenet_v3_large")
    | make_factories(
        from_transformers, "MixtralForCausalLM Gemma2ForCausalLM Phi3ForCausalLM OPTForCausalLM"
    )
    | make_factories(
        from_transformers, "GPTNeoXForCausalLM FalconForCausalLM BloomForCausalLM OlmoeForCausalLM"
    )
    | make_factories(
        from_transformers,
        "RobertaForSequenceClassification ElectraForPreTraining FalconMambaForCausalLM",
    )
    | make_factories(
        from_transformers, "AlbertForMaskedLM MPNetForTokenClassification GraniteMoeForCausalLM"
    )
    | make_factories(
        from_transformers,
        "MT5ForConditionalGeneration PegasusForConditionalGeneration",
        "text",
        "decoder",
    )
    | make_factories(
        from_transformers, "BeitForImageClassification GLPNForDepthEstimation", "pixels"
    )
    | make_factories(
        from_transformers,
        "UperNetForSemanticSegmentation MobileViTForSemanticSegmentation",
        "pixels",
    )
    | make_factory(from_transformers, "HubertForSequenceClassification", "audio")
    | make_factory(
        from_diffusers,
        "UNet2DConditionModel",
        {"sample": (1, 4, 16, 16), "encoder_hidden_states": (1, 5, 1280), **TIMESTEP_SHAPE},
    )
    | make_factory(
        from_diffusers,
        "SD3Transformer2DModel",
        {
            "hidden_states": (1, 16, 8, 8),
            "encoder_hidden_states": (1, 5, 4096),
            "pooled_projections": (1, 2048),
            **TIMESTEP_SHAPE,
        },
        num_layers=2,
    )
    | make_factory(
        from_diffusers,
        "SanaTransformer2DModel",
        {"hidden_states": (1, 32, 8, 8), "encoder_hidden_states": (1, 5, 2304), **TIMESTEP_SHAPE},
        num_layers=2,
    )
    | make_factory(from_diffusers, "AutoencoderTiny", {"sample": (1, 3, 32, 32)})
    | make_factories(from_ultralytics, "yolov5n yolov10n yolo11n-pose yolo11n-obb yolo11n-cls")
)
