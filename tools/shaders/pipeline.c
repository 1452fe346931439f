// Has the first Vulkan device compile a compute shader that is not ours, with no checks of bounds.
// usage: pipeline FILE.spv SUBGROUP_SIZE [CONSTANT...], where the constants are numbered from 0.

#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#define TRY(call) ((call) < 0 ? (fprintf(stderr, "%s failed\n", #call), exit(1)) : (void)0)
#define INFO(Type, TYPE, ...) (&(Vk##Type##CreateInfo){VK_STRUCTURE_TYPE_##TYPE##_CREATE_INFO, __VA_ARGS__})

enum { BINDINGS = 12, MOST_CONSTANTS = 32 };

int main(int count, char **words) {
    static uint32_t code[1 << 20];
    FILE *file = count >= 3 && count <= 3 + MOST_CONSTANTS ? fopen(words[1], "rb") : NULL;
    TRY(file ? 0 : -1);
    size_t bytes = fread(code, 1, sizeof code, file);

    VkInstance instance;
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3};
    TRY(vkCreateInstance(INFO(Instance, INSTANCE, .pApplicationInfo = &application), NULL, &instance));
    VkPhysicalDevice card;
    TRY(vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, &card));
    // RADV compiles what a card can do, whether or not the feature was asked for.
    VkDevice device;
    VkDeviceQueueCreateInfo *queue = INFO(DeviceQueue, DEVICE_QUEUE, .queueCount = 1, .pQueuePriorities = &(float){1});
    TRY(vkCreateDevice(card, INFO(Device, DEVICE, .queueCreateInfoCount = 1, .pQueueCreateInfos = queue), NULL, &device));

    VkDescriptorSetLayoutBinding bindings[BINDINGS];
    for (int i = 0; i < BINDINGS; i++) {
        bindings[i] = (VkDescriptorSetLayoutBinding){i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
    }
    VkDescriptorSetLayout set;
    TRY(vkCreateDescriptorSetLayout(
        device, INFO(DescriptorSetLayout, DESCRIPTOR_SET_LAYOUT, .bindingCount = BINDINGS, .pBindings = bindings), NULL, &set));
    VkPipelineLayout layout;
    VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 128};
    TRY(vkCreatePipelineLayout(device, INFO(PipelineLayout, PIPELINE_LAYOUT, NULL, 0, 1, &set, 1, &pushed), NULL, &layout));
    VkShaderModule module;
    TRY(vkCreateShaderModule(device, INFO(ShaderModule, SHADER_MODULE, .codeSize = bytes, .pCode = code), NULL, &module));

    uint32_t values[MOST_CONSTANTS];
    VkSpecializationMapEntry places[MOST_CONSTANTS];
    for (int i = 0; i < count - 3; i++) {
        values[i] = atoi(words[3 + i]);
        places[i] = (VkSpecializationMapEntry){i, 4 * i, 4};
    }
    VkSpecializationInfo constants = {count - 3, places, sizeof values, values};
    void *subgroups = INFO(PipelineShaderStageRequiredSubgroupSize, PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE,
                           .requiredSubgroupSize = atoi(words[2]));
    VkPipelineShaderStageCreateInfo *stage =
        INFO(PipelineShaderStage, PIPELINE_SHADER_STAGE, subgroups, VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
             VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants);
    VkPipeline pipeline;
    TRY(vkCreateComputePipelines(
        device, NULL, 1, INFO(ComputePipeline, COMPUTE_PIPELINE, .stage = *stage, .layout = layout), NULL, &pipeline));
}
